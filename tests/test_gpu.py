"""The whole backend on CUDA tensors. The ranks share one GPU, and talk through gloo or through NCCL's sockets."""

import contextlib
import copy
import functools
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conftest import running
from kernel_cases import RELATIVE_BIAS, Case
from kernel_cases import check as check_kernel
from memory_plans import AMPLE, OFFLOAD, following
from models import GPT, Block, causal_lm, packed_batch, tokens
from one_card import rank_of_eight
from oracle import assert_as_exact, assert_close, check, cp, qkv, recording, results
from programs import mask_data, masked_attention
from ranks import group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import cp_compile
from cp_compile.backend import backend
from cp_compile.kernels import cuda_ops, flash
from cp_compile.kernels.flash import launch, shapes, tuning

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
causal = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


@pytest.fixture(scope="module")
def gloo():
    yield from running(4, "gloo")


@pytest.fixture(scope="module")
def nccl():
    yield from running(2, "nccl")


def check_half(program, *inputs, **options):
    """In bfloat16, against float64."""
    wide = [x.detach().double().requires_grad_() if torch.is_tensor(x) else x for x in inputs]
    with recording() as record:
        actual = results(cp(program, **options), inputs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        exact, on_one_device = results(program, wide), results(program, inputs)
    assert_as_exact(actual, on_one_device, exact)
    assert record.attention[0].call.group.size == group().size()


def _attention(names, kernel, strategy):
    with torch.device("cuda"):
        shape = {"heads": 6, "kv_heads": 2, "width": 64}
        half, single, data = qkv(1031, **shape, dtype=torch.bfloat16), qkv(1031, **shape), mask_data(1031)
    check_half(masked_attention(names), *half, data, kernel=kernel, strategy=strategy)
    if names == ["causal"]:
        check(masked_attention(names), *single, data, kernel=kernel, strategy=strategy)


@pytest.mark.parametrize(("kernel", "strategy"), [("auto", "ring"), ("triton", "all_to_all"), ("aten", "all_gather")])
def test_attention(gloo, kernel, strategy):
    for names in (["causal"], ["causal", "documents"]):
        gloo.run(4, _attention, names, kernel, strategy)


@contextlib.contextmanager
def fused_ops():
    """Gives a function that names those of torch's ops that have run."""
    names = "cudnn_attention", "cudnn_attention_backward", "cuda_flash", "cuda_flash_backward"
    spies = {name: mock.Mock(wraps=getattr(cuda_ops, name)) for name in names}
    with mock.patch.multiple(cuda_ops, **spies):
        yield lambda: {name for name, spy in spies.items() if spy.called}


def _large(strategy, batch):
    with torch.device("cuda"):
        q, k, v = qkv(5000, batch, kv_heads=4, width=64, dtype=torch.bfloat16)
    # Twice the same sizes, so that a kernel which cuDNN built for other strides would show.
    for layout in (q, q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()):
        with fused_ops() as used, sdpa_kernel([SDPBackend.CUDNN_ATTENTION]):
            check_half(causal, layout, k, v, strategy=strategy)
        assert used() == {"cudnn_attention", "cudnn_attention_backward"}


def test_cudnn_under_each_strategy(gloo):
    for strategy, batch in (("ring", 2), ("all_gather", 1), ("all_to_all", 2)):
        gloo.run(4, _large, strategy, batch)


def _in_a_context(inside):
    def program(q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if inside else contextlib.nullcontext():
            return causal(q, k, v)

    with torch.device("cuda"):
        inputs = qkv(4096, 1, width=64, dtype=torch.bfloat16)
    with fused_ops() as used:
        with contextlib.nullcontext() if inside else sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = cp(program)(*inputs)
        out.local.sum().backward()
    assert used() == {"cuda_flash", "cuda_flash_backward"}


def _very_low_scores():
    """Each rank's keys are 64 more than a multiple of 128, and every lse is below -88.7."""
    with torch.device("cuda"):
        q, k, v = qkv(2 * 704, 1, width=64, dtype=torch.bfloat16)
    q.data[..., 0], k.data[..., 0] = 1, -120 * 8
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION]):
        found = results(cp(F.scaled_dot_product_attention, strategy="ring"), (q, k, v))
    assert all(x.isfinite().all() for x in found.values())


def _changing_lengths():
    program = cp(causal, dynamic=True, strategy="ring")
    with mock.patch.object(cuda_ops.Builds, "FREE", 0), fused_ops() as used:
        for length in (4200, 4300):
            with torch.device("cuda"):
                results(program, qkv(length, 1, width=64, dtype=torch.bfloat16))
    assert not used() & {"cudnn_attention", "cudnn_attention_backward"}


def test_sdpa_kernel_holds_in_both_passes_and_cudnn_is_kept_from_its_faults(gloo):
    for inside in (False, True):
        gloo.run(2, _in_a_context, inside)
    gloo.run(2, _very_low_scores)
    gloo.run(2, _changing_lengths)


def small_llama():
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "vocab_size": 9000}
    return causal_lm(**sizes, initializer_range=0.02, use_cache=False).cuda()


def gradients(model, program, batch):
    model.zero_grad()
    loss = program(**batch).loss
    loss.backward()
    grads = {name: getattr(x.grad, "full_tensor", x.grad.clone)() for name, x in model.named_parameters()}
    return {"loss": loss.detach()} | {f"gradient of {name}": x for name, x in grads.items()}


def _train(wraps):
    """Packed batches of changing length, in bfloat16 and with default settings."""
    exact = small_llama().bfloat16().float()
    half, model = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).to(torch.float32 if wraps else torch.bfloat16)
    if wraps:
        mesh, policy = DeviceMesh.from_group(group(), "cuda"), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        cp_compile.reduce_once(model)
    compiled = torch.compile(model, backend=backend)
    for lengths in ([700, 90, 1300], [300, 1500], [2000, 33, 400, 170]):
        batch = {name: x.cuda() for name, x in packed_batch(lengths, 9000).items()}
        with recording() as record:
            actual = gradients(model, compiled, batch)
        assert_as_exact(actual, gradients(half, half, batch), gradients(exact, exact, batch))
        assert [plan.call.group.size for plan in record.attention] == [2, 2]


def test_a_llama_through_inductor_over_gloo(gloo):
    gloo.run(2, _train, False)


def test_a_llama_under_fsdp2_over_nccl(nccl):
    nccl.run(2, _train, True)


def _dropout():
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1) * 0 + x, 0.5)

    x = torch.ones(1, 2, 3000, 64, device="cuda", requires_grad=True)
    out = cp(functools.partial(checkpoint, block, use_reentrant=False), compiler="inductor")(x)
    out.backward(torch.ones_like(x))
    torch.testing.assert_close(x.grad, cp_compile.full(out))  # the backward pass used the same mask
    assert 0.49 < (x.grad > 0).float().mean() < 0.51


def _different_batches():
    model, ids = GPT(layers=1).cuda(), tokens(24).cuda()
    program = cp(model)
    with pytest.raises(cp_compile.RankMismatchError, match=r"L\['ids'\]"):
        program((ids + group().rank()) % 24, ids)
    with pytest.raises(cp_compile.RankMismatchError, match="gradient"):
        (program(ids, ids)[1] * (1 + group().rank())).backward()
    assert model.head.weight.grad is None
    check(model, ids, ids)


def test_dropout_under_a_checkpoint_and_ranks_that_disagree(nccl):
    nccl.run(2, _dropout)
    nccl.run(2, _different_batches)


def _replays(trains):
    model = torch.nn.Sequential(Block(128, 2, causal=trains), Block(128, 2, causal=trains)).cuda()
    compiled, parameters = torch.compile(model, backend=backend, mode="reduce-overhead"), dict(model.named_parameters())
    for number in range(5):
        x = torch.randn(1, 1000, 128, device="cuda")
        with torch.set_grad_enabled(trains), recording() as record:
            assert_close(*(results(each, [x], None, parameters) for each in (compiled, model)))
        # Python runs attention while a graph warms up and while it is recorded, and never again.
        assert [plan.call.group.size for plan in record.attention] == [2, 2] * (number < 2)


@pytest.mark.parametrize("trains", [False, True])
def test_cuda_graphs_replay_attention_and_its_collectives(nccl, trains):
    nccl.run(2, _replays, trains)


def _replays_around_a_mask():
    def program(x, document):
        return F.scaled_dot_product_attention(x.sin(), x, x, document[:, None] == document).cos()

    compiled = torch.compile(program, backend=backend, mode="reduce-overhead")
    for size in (100, 200, 300, 400):
        x = torch.randn(1, 2, 1000, 64, device="cuda", requires_grad=True)
        inputs = x, torch.arange(1000, device="cuda") // size
        assert_close(results(compiled, inputs), results(program, inputs))


def test_cuda_graphs_leave_out_attention_whose_mask_changes(nccl):
    nccl.run(2, _replays_around_a_mask)


def _synchronisations(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)]


def test_a_step_with_a_new_mask_waits_for_nothing_but_its_own_events():
    """As rank 0 of 8, with real NCCL calls on a group of one."""
    model = small_llama().bfloat16()
    batches = [{name: x.cuda() for name, x in packed_batch([n, 8192 - n], 9000).items()} for n in (1000, 3000, 5000)]
    with rank_of_eight(), mock.patch.object(tuning, "LEAST_WORK", float("inf")):
        compiled = cp(model, compiler="inductor")
        found = [_synchronisations(lambda x=x: compiled(**x).loss.backward()) for x in batches]
        assert dist.get_world_size() == 8 and len(_synchronisations(batches[0]["labels"].sum().item)) == 1
    assert found[1:] == [[], []]


def _long(length, width):
    blocks = tuple((start, 128) for start in range(0, length, 128))
    return Case(q_blocks=blocks, kv_blocks=blocks, heads=4, kv_heads=2, width=width, dtype=torch.bfloat16)


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("width", [64, 128])
def test_each_candidate_through_descriptors(width, number, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    candidates = shapes.candidates
    monkeypatch.setattr(shapes, "candidates", lambda *args: [candidates(*args)[number]])
    monkeypatch.setattr(launch, "describe", mock.Mock(wraps=launch.describe))
    check_kernel(flash, _long(1024, width))
    assert launch.describe.called


def test_tuning_on_the_card():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has several candidates")
    with mock.patch.multiple(tuning, LEAST_WORK=0, do_bench=mock.Mock(wraps=tuning.do_bench), _fastest={}):
        check_kernel(flash, replace(_long(256, 64), dropout=0.2, **RELATIVE_BIAS))
        timings = tuning.do_bench.call_count
        check_kernel(flash, replace(_long(512, 64), dropout=0.2, **RELATIVE_BIAS))
        assert timings == tuning.do_bench.call_count == 9


def _offloaded():
    with torch.device("cuda"):
        model, ids = GPT(width=64, heads=4, layers=3, context=20_000), tokens(20_000)
    with following(OFFLOAD):
        record = check(model, ids, ids, compiler="inductor", memory_budget=AMPLE, tolerance=1e-4)
    assert {len(plan.head_groups) for plan in record.attention} == {4}


def test_tiles_and_copies_to_the_host(gloo):
    gloo.run(2, _offloaded)
