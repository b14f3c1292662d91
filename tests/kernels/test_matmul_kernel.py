from dataclasses import replace
from unittest import mock

import pytest
import torch
from kernel_cases import (
    CASES,
    CAUSAL,
    DISTANCE,
    SCORE,
    SMALL,
    Case,
    assert_matches,
    build,
    check,
    real,
    reference,
    run_backward,
    run_forward,
)
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from cp_compile.ir import expr
from cp_compile.ir.expr import KV, ROW, TRUE, B, H, Q, apply, cast, load
from cp_compile.kernels import aten, cpu_race, fusion, matmul
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.interface import Kind, Tiles
from cp_compile.kernels.rectangles import cover

CPU = torch.device("cpu")


def blocks(count, size):
    return tuple((i * size, size) for i in range(count))


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    check(matmul, CASES[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["causal", "grouped_heads", "blind_rows", "dropout"])
def test_dtypes(name, dtype):
    check(matmul, replace(CASES[name], dtype=dtype))


@pytest.mark.parametrize("heads_at_once", [1, 2, 4, 12])
def test_any_division_of_batch_and_heads(heads_at_once, monkeypatch):
    for name in ("CPU_SCORES", "DEVICE_SCORES"):
        monkeypatch.setattr(matmul, name, heads_at_once * 23 * 40)
    score = apply("add", SCORE, load(0, [B, H, KV], torch.float32))
    case = replace(SMALL, batch=3, heads=6, kv_heads=2, first_head=1, dropout=0.2, score=score, learned=(0,))
    check(matmul, replace(case, operands=lambda: [torch.randn(3, 7, 40)]))


@pytest.mark.parametrize("name", ["causal", "grouped_heads", "blind_rows", "dropout"])
def test_onednn_products(name, monkeypatch):
    monkeypatch.setattr(matmul, "CPU_SCORES", 1)
    check(cpu_race.onednn_tiles, CASES[name], CPU)


@pytest.mark.parametrize(("lead", "tiles", "wins"), [(1.2, 0.1, False), (2.0, 1.1, False), (2.0, 0.7, True)])
def test_the_tiles_are_taken_where_they_are_faster(lead, tiles, wins, monkeypatch):
    monkeypatch.setattr(cpu_race, "products", lambda *_: 1 / lead)
    monkeypatch.setattr(cpu_race, "trial", lambda kernel, *_: 1.0 if kernel is aten else tiles)
    assert cpu_race.winner.__wrapped__(torch.float32, 8) is (cpu_race.onednn_tiles if wins else aten)


def test_a_score_that_ignores_the_keys():
    check(matmul, replace(SMALL, score=apply("sin", real(Q))))


def test_dropping_everything():
    check(matmul, replace(SMALL, dropout=1.0))


def test_autocast_changes_nothing():
    problem = build(CASES["soft_cap"])
    expected = reference(problem)
    with torch.autocast(problem.q.device.type, torch.bfloat16):
        actual = run_forward(matmul, problem)
        actual |= run_backward(matmul, problem, **actual)
    assert_matches(actual, expected, torch.float32)


@pytest.mark.parametrize("seed", range(5))
def test_rectangles_cover_each_tile_once_and_mask_no_full_one(seed):
    torch.manual_seed(seed)
    kinds = torch.randint(4, (2, 4, 5), dtype=torch.uint8).repeat_interleave(5, 1).repeat_interleave(7, 2)
    kinds = torch.where(torch.rand(kinds.shape) < 0.05, kinds.flip(2), kinds)
    tiles = Tiles(torch.arange(20), torch.arange(35), range(21), range(36), kinds)
    visits, masked = torch.zeros_like(kinds), torch.zeros_like(kinds, dtype=torch.bool)
    for area in cover(tiles, matmul.LIMITS):
        visits[area[:3]] += 1
        masked[area[:3]] = area.kind == Kind.PARTIAL
    assert visits.equal((kinds != Kind.EMPTY).byte())
    assert masked.equal((kinds == Kind.CAUSAL) | (kinds == Kind.PARTIAL))


def test_working_memory_is_bounded(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not op.is_view:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr(matmul, "CPU_SCORES", 2**14)
    case = Case(blocks(24, 16), blocks(24, 16), batch=3, heads=16, width=4)
    problem = build(case, CPU)
    with Largest() as largest:
        matmul.forward(*problem[:5], mock.Mock(Accumulator))
    assert 0 < largest.size <= 2**14


def test_bfloat16_is_as_exact_as_atens_flash_op():
    problem = build(Case(blocks(4, 128), blocks(4, 128), width=64, dtype=torch.bfloat16, grad_lse=False), CPU)
    expected = reference(problem)
    ours = run_forward(matmul, problem)
    ours |= run_backward(matmul, problem, **ours)
    inputs = [x.requires_grad_() for x in problem[:3]]
    out = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, is_causal=True)[0]
    theirs = out, *torch.autograd.grad(out, inputs, problem.grad_out)
    for name, x in zip(["out", "dq", "dk", "dv"], theirs):
        assert (ours[name].bfloat16() - expected[name]).norm() <= (x - expected[name]).norm(), name


@pytest.mark.slow
def test_one_compile_serves_all_sizes_strides_and_values(monkeypatch):
    monkeypatch.setattr(matmul, "FUSE_FROM", 0)
    # The bias is rounded to bfloat16, which the compiler must not optimise away.
    bias = cast(apply("mul", real(DISTANCE), 0.013), torch.bfloat16)
    score = apply("add", apply("tanh", SCORE), apply("add", bias, load(0, [H, ROW, KV], torch.float32)))
    mask = apply("and", CAUSAL, apply("le", DISTANCE, expr.scalar(0)))
    base = replace(SMALL, mask=mask, score=score, learned=(0,), dropout=0.25, scalars=(30,))
    thin = replace(base, scalars=(1,), operands=lambda: [torch.randn(1, 1, 8)])
    many = replace(base, batch=2, heads=4, kv_heads=2, dropout=0.5)
    cases = [
        replace(thin, q_blocks=((5, 1),), kv_blocks=((0, 8),)),
        replace(thin, q_blocks=((3, 6), (20, 1)), kv_blocks=((5, 1), (30, 1), (7, 3))),
        replace(many, scalars=(7,), operands=lambda: [torch.randn(40, 23, 4).permute(2, 1, 0)]),
        replace(many, dtype=torch.bfloat16, operands=lambda: [torch.randn(50)[10:].expand(4, 1, 40)]),
    ]

    dynamo = [dict(counters[name]) for name in ("frames", "stats")]
    check(matmul, replace(base, operands=lambda: [torch.randn(1, 23, 40)]), CPU)
    compiles = fusion._compile.cache_info().misses
    for case in cases:
        check(matmul, case, CPU)
    assert fusion._compile.cache_info().misses == compiles > 0
    assert [counters[name] for name in ("frames", "stats")] == dynamo


def test_small_problems_compile_nothing(monkeypatch):
    monkeypatch.setattr(matmul, "run_fused", lambda *args: pytest.fail("compiled"))
    check(matmul, Case(mask=TRUE, batch=2, heads=4))
