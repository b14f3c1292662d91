"""What a GPU rank would launch, copy and wait for, counted without one."""

import contextlib
from unittest import mock

import counts
import like_nccl
import pytest
import torch
import torch.nn.functional as F
from models import causal_lm, packed_batch
from oracle import assert_close, cp, recording
from ranks import Pool, group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cp_compile
from cp_compile.comm import checksum


@pytest.mark.parametrize("rank", [0, 3, 7])
@pytest.mark.parametrize(
    ("mask", "strategy", "most_bytes"),
    [("causal", "all_to_all", 2.2e9), ("causal", "all_gather", 2.3e9), ("documents", "auto", 1e9)],
)
def test_a_layer_takes_few_kernels_and_collectives(mask, strategy, most_bytes, rank):
    found, _ = counts.count(mask, strategy, rank)
    assert 0 < found.kernels <= 30 and 0 < found.collectives <= 6 and found.bytes_moved <= most_bytes


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_a_round_of_the_ring_takes_few(rank):
    found, plan = counts.count("causal", "ring", rank)
    rounds = len(plan.rounds) - 1  # the rank's own keys do not travel
    assert rounds == 7 and found.kernels <= 6 * rounds and found.collectives <= 3 * rounds
    assert found.bytes_moved <= 4.8e9


@pytest.mark.parametrize("strategy", ["all_to_all", "all_gather", "ring"])
def test_the_cost_model_counts_the_copies(strategy):
    found, plan = counts.count("causal", strategy, 7)
    assert plan.cost.copied_bytes[7] == pytest.approx(found.bytes_moved, rel=0.15)


def _steady_step(wrapper, layers):
    """The host's waits in each pass of a step with a new batch, and the batches of checksums."""
    width = 192 if wrapper == "ddp" else 16  # large enough for DDP to split its graph
    model = causal_lm(num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width, use_cache=False)
    program, options = model, {"compiler": "eager", "strict": True}
    if wrapper == "blocks":
        for layer in model.model.layers:
            layer.compile(backend="cp", options=options)
    if wrapper == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group(), "cpu"))
    if wrapper == "ddp":
        program = DistributedDataParallel(model, process_group=group(), bucket_cap_mb=1)
    program = program if wrapper == "blocks" else torch.compile(program, backend="cp", options=options)
    for first in (100, 120, 140):  # parameters are compared in the first two
        batch, waits = packed_batch([first, 300 - first]), [like_nccl.device.waits]
        with mock.patch.object(checksum, "checksums", wraps=checksum.checksums) as sums, recording() as record:
            loss = program(**batch).loss
            waits.append(like_nccl.device.waits)
            loss.backward()
    assert [plan.call.group.size for plan in record.attention] == [2] * layers
    return waits[1] - waits[0], like_nccl.device.waits - waits[1], sums.call_count


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "readings"), [(None, 1), ("fsdp", 2), ("ddp", 3)])
def test_a_steady_step_waits_for_each_new_input_and_never_for_a_layer(queued, wrapper, readings):
    """The wrappers cut the graph so that the labels, and under DDP the mask, come to a later piece than the rest."""
    for forward, backward, launches in queued.run(2, _steady_step, wrapper, 4):
        assert (forward, backward) == (readings, 1) and launches <= readings + 2


@pytest.mark.slow
def test_the_waits_of_compiled_blocks_and_an_eager_head_do_not_grow_with_the_layers(queued):
    shallow, deep = (queued.run(2, _steady_step, "blocks", layers) for layers in (2, 4))
    assert shallow == deep and [waits[:2] for waits in deep] == [(2, 3)] * 2


def _refilled():
    """A buffer that is refilled in a way that leaves no trace on the tensor."""

    def layer(x, document):
        return F.scaled_dot_product_attention(x, x, x, document[:, None] == document)

    compiled, document = cp(layer, outputs="sharded"), torch.zeros(300, dtype=torch.int64)
    x = expected = torch.randn(1, 1, 300, 4)
    for size in (50, 170, 20):
        document.data.copy_(torch.arange(300) // size)
        x, expected = compiled(x, document), layer(expected, document)
    assert_close({"out": cp_compile.full(x)}, {"out": expected})


def test_a_mask_is_read_again_at_each_step(queued):
    queued.run(2, _refilled)


def _refilled_after_backward():
    """The shard was made ahead of time, and the second graph is another one."""

    def layer(x, document):
        return F.scaled_dot_product_attention(x, x, x, document[:, None] == document)

    x, document = torch.randn(1, 1, 300, 4), torch.arange(300) // 50
    ahead = cp_compile.shard(x, 2).requires_grad_()
    cp(layer)(ahead, document).local.sum().backward()
    document.data.copy_(torch.arange(300) // 170)
    found = cp(lambda x, document: layer(x, document) * 2)(ahead, document)
    assert_close({"out": cp_compile.full(found).detach()}, {"out": layer(x, document) * 2})


def test_a_backward_pass_ends_a_step(queued):
    queued.run(2, _refilled_after_backward)


def _stuck_device():
    """Rank 1's device never gets to its checksums, as if it stood in a collective."""
    program = cp(lambda x: F.scaled_dot_product_attention(x, x, x).sum(), timeout=1)
    program(torch.randn(1, 1, 16, 4))
    with (
        mock.patch.object(like_nccl.Event, "query", lambda event: group().rank() == 0),
        pytest.raises(cp_compile.RankFailureError, match="after 1 s"),
    ):
        program(torch.randn(1, 1, 16, 4))


def test_a_wait_for_the_device_is_watched():
    with contextlib.closing(Pool(2, "like nccl")) as pair:  # its group does not survive
        pair.run(2, _stuck_device)
