"""The attention engine, through ``scaled_dot_product_attention``."""

import pytest
import torch
import torch.nn.functional as F
from models import causal_lm, tokens
from oracle import check, cp, qkv, relative_error, results
from ranks import group
from torch.nn.functional import scaled_dot_product_attention


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def bidirectional(q, k, v):
    return scaled_dot_product_attention(q, k, v, enable_gqa=True)  # bound at import time


def _matches(program, length, options, **shape):
    record = check(program, *qkv(length, **shape), sharded=length >= 4 * group().size(), **options)
    return record.attention[0].cost.rounds


@pytest.mark.parametrize("program", [causal, bidirectional])
@pytest.mark.slow
def test_ring_gradients_on_four_ranks(pool, program):
    assert pool.run(4, _matches, program, 1031, {"strategy": "ring"}, kv_heads=2) == [4] * 4


@pytest.mark.parametrize("program", [causal, bidirectional])
@pytest.mark.parametrize(("length", "ranks"), [(1, 2), (2, 4), (7, 2), (9, 2), (65, 2), (65, 4)])
def test_any_length(pool, program, length, ranks):
    pool.run(ranks, _matches, program, length, {})


def _bfloat16_errors(strategy):
    inputs = qkv(1024, batch=1, heads=2, width=32, dtype=torch.bfloat16)
    upstream = torch.randn(inputs[0].shape).bfloat16()

    def run(program, tensors):
        out = program(*tensors)
        return [out, *torch.autograd.grad(out, tensors, upstream.to(out.dtype))]

    truth = run(causal, [x.detach().double().requires_grad_() for x in inputs])
    ours, single = run(cp(causal, strategy=strategy), inputs), run(causal, inputs)
    return [relative_error(a.detach(), x) / relative_error(b.detach(), x) for a, b, x in zip(ours, single, truth)]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_bfloat16_is_as_accurate_as_on_one_device(pool, ranks):
    assert max(pool.run(ranks, _bfloat16_errors, "ring")[0]) <= 2


def _far_apart(high):
    q, k, v = (x.detach().double() for x in qkv(16, width=4))
    q[..., 0] = 20.0
    k[..., 0] = torch.where((torch.arange(16) // 4 % 3 == 0) == high, 20.0, 0.0)  # rank 0 holds the ends
    check(bidirectional, *(x.requires_grad_() for x in (q, k, v)))
    q, k, v = (x.detach().float().requires_grad_() for x in (q, k, v))
    assert all(x.isfinite().all() for x in results(cp(bidirectional), (q, k, v)).values())


@pytest.mark.parametrize("high", [True, False])
def test_one_shard_scores_200_above_the_other(pool, high):
    pool.run(2, _far_apart, high)


def _masked_rows():
    mask = torch.rand(16, 16) > 0.3
    mask[3], mask[5, :2], mask[5, -2:], mask[9, 2:-2] = False, False, False, False
    check(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), *qkv(16), mask)


def test_rows_masked_on_one_shard_and_on_all(pool):
    pool.run(4, _masked_rows)


def _forms():
    q, k, v = qkv(21)
    strided = torch.randn(2, 8, 21, 4).transpose(1, 3).requires_grad_()
    check(causal, strided, k, strided)
    for tensors in (
        (q[0], k[0], v[0]),
        (q[0, 0], k[0, 0], v[0, 0]),
        (q.unflatten(1, (2, 2)), k[:, :2, None], v[:, :2, None]),
        (q, k[:1], v[:1, :1]),
        (q.double(), k.double(), v.double()),
        (q[:, :, :13], k, v),
    ):
        torch.compiler.reset()
        check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3), *tensors)


def test_any_strides_ranks_and_broadcasts(pool):
    pool.run(2, _forms)


def _llama_with_triton():
    ids = tokens(37, batch=1)
    record = check(causal_lm(num_hidden_layers=1), kwargs={"input_ids": ids, "labels": ids}, kernel="triton")
    return [key for _, steps in record.attention[0].rounds for step in steps for key in step.tiles.derived]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pool's ranks use the CPU, and so the interpreter")
def test_triton_through_the_whole_backend(pool):
    for used in pool.run(2, _llama_with_triton):
        assert used and "cp_compile.kernels.aten" not in used
