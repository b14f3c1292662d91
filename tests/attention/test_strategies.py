"""Every strategy with every kind of mask, and the choice among them."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import check, qkv
from programs import mask_data, masked_attention
from ranks import group
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh

from cp_compile import explain
from cp_compile.comm import checksum
from cp_compile.kernels import copies

PROGRAMS = {
    "none": lambda q, k, v, data: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "causal": masked_attention(["causal"]),
    "window": masked_attention(["causal", "long window"], alibi=True),
    "documents": masked_attention(["causal", "documents"]),
    "padding": masked_attention(["causal", "left padding"], "finfo"),
}


def _run(mask, length=613, shape=None, **options):
    """Also asserts that the bytes sent are those that the plan counts."""
    counters.clear()
    record = check(PROGRAMS[mask], *qkv(length, **shape or {"kv_heads": 2}), mask_data(length), **options)
    assert counters["stats"]["unique_graphs"] == 1
    (plan,) = record.attention
    assert record.attention_bytes == (plan.cost.forward_bytes + plan.cost.backward_bytes())[group().rank()]
    return plan.cost


@pytest.mark.parametrize("mask", PROGRAMS)
@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [*((name, ranks) for name in ("ring", "all_gather", "all_to_all") for ranks in (2, 3, 4)), ("hybrid", 4)],
)
def test_strategy_by_mask_by_ranks(queued, strategy, ranks, mask):
    costs = queued.run(ranks, _run, mask, strategy=strategy, ranks_per_node=2)
    assert {cost.schedule.strategy for cost in costs} == {strategy}


@pytest.mark.parametrize("strategy", ["all_to_all", "hybrid"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 6), (28, 7), (8, 1), (3, 1)])
def test_any_head_count(queued, strategy, heads, kv_heads):
    queued.run(4, _run, "causal", 67, {"heads": heads, "kv_heads": kv_heads}, strategy=strategy, ranks_per_node=2)


def test_nodes_of_unequal_size(pool):
    pool.run(5, _run, "documents", strategy="hybrid", ranks_per_node=2)


def _two_to_a_node():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        return _run("none", 67, strategy="hybrid").rounds


def test_hybrid_from_the_local_world_size(queued):
    assert queued.run(4, _two_to_a_node) == [2] * 4


def _on_a_mesh():
    mesh = DeviceMesh("cpu", torch.arange(8).view(4, 2), mesh_dim_names=("node", "local"))
    return _run("causal", 67, strategy="hybrid", mesh=mesh).rounds


def test_hybrid_from_a_two_dimensional_mesh(pool):
    assert pool.run(8, _on_a_mesh) == [4] * 8


@pytest.mark.parametrize("queries", [1, 5, 16])
def test_few_queries_visit_the_keys(queued, queries):
    assert queued.run(3, _few_queries, queries) == ["queries"] * 3


def _few_queries(length):
    def program(q, k, v):
        k = F.scaled_dot_product_attention(k, k, v, is_causal=True)
        return F.scaled_dot_product_attention(q, k, v, torch.arange(2000) <= torch.arange(1900, 1900 + length)[:, None])

    return check(program, *qkv(length, kv_length=2000), latency=1e-9).attention[1].cost.schedule.strategy


def _uneven(strategy):
    def program(q, k, v, documents, bias):
        mask = (documents[:, None] == documents) & torch.ones(3072, 3072, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, (q[..., :1] @ bias).masked_fill(~mask, -torch.inf))

    documents = torch.arange(3072) // 16
    documents[1024:2048] = -1  # one long document among short ones
    bias = torch.randn(1, 3072, requires_grad=True)
    record = check(
        program, *qkv(3072, batch=1, heads=2), documents, bias, strategy=strategy, flops=1e6, ranks_per_node=2
    )
    cost = record.attention[0].cost
    return cost.schedule.balanced, cost.pairs.max() / cost.pairs.mean()


@pytest.mark.parametrize("strategy", ["ring", "all_gather", "hybrid"])
@pytest.mark.slow
def test_work_moves_from_a_rank_with_a_long_document(queued, strategy):
    for balanced, imbalance in queued.run(4, _uneven, strategy):
        assert balanced and imbalance < 1.2


def choice(program, world_size, heads, kv_heads, length, **options):
    q, k = (torch.empty(1, count, length, 128, device="meta", dtype=torch.bfloat16) for count in (heads, kv_heads))
    (call,) = explain(program, q, k, k, None, world_size=world_size, options=options).attention
    return call


def test_auto_follows_heads_links_and_memory():
    slow = {"intra_node_bandwidth": 1e9, "inter_node_bandwidth": 1e9}
    assert choice(PROGRAMS["none"], 8, 32, 32, 8192, **slow).strategy == "all_to_all"
    assert choice(PROGRAMS["none"], 8, 32, 1, 8192, **slow).strategy in ("ring", "all_gather")
    assert choice(PROGRAMS["none"], 64, 8, 8, 2**16, inter_node_bandwidth=1e9).strategy == "hybrid"
    long = choice(PROGRAMS["none"], 64, 32, 8, 2**20)
    assert long.strategy != "all_gather" and "too much memory" in long.reason


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize(("mask", "share"), [("window", 1 / 4), ("documents", 1 / 2)])
def test_sparse_masks_send_little_and_stay_balanced(ranks, mask, share):
    length, generator = 8192 * ranks, torch.Generator().manual_seed(ranks)
    stops = (2048 * torch.randn(length // 512, generator=generator).exp()).long().cumsum(0)

    def program(q, k, v, document):
        i = torch.arange(length)
        near = i[:, None] - i < 1024 if mask == "window" else document[:, None] == document
        return F.scaled_dot_product_attention(q, k, v, near & (i <= i[:, None]), enable_gqa=True)

    q, k = (torch.empty((), dtype=torch.bfloat16).expand(1, heads, length, 128) for heads in (32, 8))
    (call,) = explain(program, q, k, k, torch.bucketize(torch.arange(length), stops), world_size=ranks).attention
    assert np.mean(call.bytes_sent) <= share * (ranks - 1) * 8192 * 8 * 2 * 128 * 2
    assert call.imbalance <= 1.1


def _as_on_a_gpu(strategy):
    with mock.patch.object(copies, "is_fused", lambda x: True), mock.patch.object(checksum, "is_fused", lambda x: True):
        _run("documents", 150, {"heads": 6, "kv_heads": 2, "batch": 2}, strategy=strategy, kernel="triton")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks use the CPU, and so the interpreter")
@pytest.mark.parametrize(("strategy", "ranks"), [("ring", 3), ("all_to_all", 4)])
def test_with_the_triton_kernels_for_tiles_and_copies(queued, strategy, ranks):
    queued.run(ranks, _as_on_a_gpu, strategy)
