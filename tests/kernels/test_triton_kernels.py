"""The Triton kernels against a dense reference: on a GPU if there is one, else in the interpreter."""

import inspect
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import (
    CASES,
    DEVICE,
    DISTANCE,
    RELATIVE_BIAS,
    SCORE,
    SMALL,
    UNSHARDED,
    Case,
    assert_matches,
    build,
    check,
    every_op,
    real,
    reference,
    run_backward,
    run_forward,
)

from cp_compile.ir import expr
from cp_compile.ir.expr import FALSE, KV, TRUE, Q, apply, cast, const, load
from cp_compile.kernels import flash
from cp_compile.kernels.flash import codegen, launch, runs, shapes, tuning
from cp_compile.kernels.flash.shapes import Shape
from cp_compile.kernels.interface import Kind, Scoring

INF = math.inf
pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")  # raised by its use of numpy


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(flash, CASES[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["causal", "learned_biases"])
def test_half_precision(name, dtype):
    check(flash, replace(CASES[name], dtype=dtype))


@pytest.mark.parametrize(("width", "v_width"), [(1, 3), (7, 1), (80, 40), (192, 128), (256, 256)])
def test_head_widths(width, v_width):
    check(flash, replace(SMALL, width=width, v_width=v_width))


@pytest.fixture
def describe(monkeypatch):
    """Records the descriptors that are made for sm_90."""
    monkeypatch.setattr(launch, "_capability", lambda device: (9, 0))
    monkeypatch.setattr(launch, "describe", mock.Mock(wraps=launch.describe))
    return launch.describe


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_programs_and_steps_that_split_a_tile(capability, describe, monkeypatch):
    monkeypatch.setattr(launch, "_capability", lambda device: capability)
    check(flash, replace(CASES["learned_biases"], dtype=torch.float16, dropout=0.2))
    assert describe.called == (capability >= (9, 0))


def test_masked_tiles_through_descriptors():
    check(flash, replace(UNSHARDED, heads=2, width=24, v_width=40, dtype=torch.float16))


@pytest.mark.parametrize(
    ("layout", "described"),
    [
        pytest.param(CASES["grouped_heads"].layout, True, id="heads inside rows"),
        pytest.param(lambda x: x[:, :1].expand_as(x), False, id="broadcast"),
        pytest.param(lambda x: torch.cat([x, x], -1)[..., 1:17], False, id="odd address"),
        pytest.param(lambda x: torch.cat([x, x[..., :1]], -1)[..., :16], False, id="odd stride"),
    ],
)
def test_descriptors_need_aligned_strides(layout, described, describe):
    check(flash, replace(SMALL, heads=2, kv_heads=2, dtype=torch.float16, layout=layout))
    assert describe.called == described


def test_what_follows_a_short_block_has_no_effect():
    """The second block of each side is hidden from the first of the other, and holds NaN."""
    near = apply("lt", apply("abs", DISTANCE), 100)
    blocks = {"q_blocks": ((0, 9), (500, 20)), "kv_blocks": ((0, 30), (700, 20))}
    case = Case(dtype=torch.float16, mask=near, **blocks, **RELATIVE_BIAS)
    problem = build(case)
    expected = reference(problem, case.learned)
    problem.q[:, :, 9:] = problem.grad_out[:, :, 9:] = problem.k[:, :, 30:] = problem.v[:, :, 30:] = math.nan
    assert_matches(run_forward(flash, problem), expected, case.dtype)
    assert_matches(run_backward(flash, problem, expected["out"], expected["lse"], case.learned), expected, case.dtype)


@pytest.fixture
def clock(monkeypatch):
    """Has launches of any size choose between two shapes, by a clock that finds the second faster."""

    def bench(run, **_):
        run()
        return 1 / run.args[0].inner

    monkeypatch.setattr(shapes, "candidates", lambda *_: [Shape(64, 32, 4, 1), Shape(32, 64, 4, 1)])
    with mock.patch.multiple(tuning, LEAST_WORK=0, do_bench=mock.Mock(wraps=bench), _fastest={}):
        yield tuning.do_bench


def test_tuning_happens_once_and_leaves_gradients_and_dropout_alone(clock):
    case = replace(CASES["alibi"], heads=1, dropout=0.3)
    check(flash, case)
    assert list(tuning._fastest.values()) == [Shape(32, 64, 4, 1)] * 3
    check(flash, replace(case, q_blocks=((30, 16),), kv_blocks=((0, 33),)))
    assert clock.call_count == 6


def test_small_launches_and_deterministic_mode_are_not_tuned(clock):
    with mock.patch.object(tuning, "LEAST_WORK", 2):
        run_forward(flash, build(SMALL))
    with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True):
        run_forward(flash, build(SMALL))
    assert not clock.called


def test_tuning_skips_a_shape_that_does_not_fit(clock):
    def run(shape):
        if shape.inner > 32:
            raise triton.OutOfResources(2, 1, "shared memory")

    large, small = Shape(64, 64, 4, 1), Shape(64, 32, 4, 1)
    assert tuning.fastest("signature", [large, small], run, ()) == small


def test_runs_of_several_tiles():
    blocks = ((0, 128), (128, 128), (500, 128), (628, 20), (300, 128))
    check(flash, Case(q_blocks=blocks[1:], kv_blocks=blocks))
    check(flash, Case(q_blocks=blocks[1:4], kv_blocks=blocks[:4], mask=apply("eq", apply("mod", DISTANCE, 3), 0)))


def test_dropping_everything():
    problem = build(replace(SMALL, dropout=1.0))
    assert_matches(run_forward(flash, problem), reference(problem), torch.float32)


def test_a_row_biased_by_the_lowest_float_attends_evenly():
    bias = apply("where", apply("lt", Q, 30), torch.finfo(torch.float32).min, const(0, torch.float32))
    problem = build(replace(SMALL, mask=TRUE, score=apply("add", SCORE, bias)))
    out = run_forward(flash, problem)["out"]
    torch.testing.assert_close(out[0, 0, :10].float(), problem.v[0, 0].mean(0).expand(10, -1))


def test_full_tiles_ignore_the_mask_and_empty_tiles_are_not_read():
    problem = build(Case(q_blocks=((128, 128),), kv_blocks=((0, 128), (256, 128))))
    expected = reference(problem)
    problem.k[:, :, 128:] = problem.v[:, :, 128:] = math.nan
    problem = problem._replace(scoring=replace(problem.scoring, mask=FALSE))
    assert_matches(run_forward(flash, problem), expected, torch.float32)
    assert_matches(run_backward(flash, problem, expected["out"], expected["lse"]), expected, torch.float32)


def test_broadcast_upstream_gradients():
    problem = build(SMALL)
    grads = {name: getattr(problem, name) for name in ("grad_out", "grad_lse")}
    problem = problem._replace(**{name: x[..., :1].expand_as(x) for name, x in grads.items()})
    expected = reference(problem)
    assert_matches(run_backward(flash, problem, expected["out"], expected["lse"]), expected, torch.float32)


def test_runs_end_at_short_blocks_and_at_changes_of_kind():
    full, partial, empty = Kind.FULL, Kind.PARTIAL, Kind.EMPTY
    kinds = torch.tensor([[[empty] * 4 + [partial], [full, full, full, partial, Kind.CAUSAL]]])
    blocks, offsets, bounds = runs.list_runs(kinds, [0, 7, 135], [0, 128, 256, 300, 428, 556])
    assert blocks.tolist() == [[7, 135], [0, 7]]
    assert offsets.tolist() == [0, 1, 3, 3, 4]
    assert bounds.tolist() == [[0, 256], [256, 300], [300, 556], [428, 556]]


def test_tile_lists_are_made_once(monkeypatch):
    problem = build(SMALL)

    def both_passes():
        results = run_forward(flash, problem)
        return results | run_backward(flash, problem, **results)

    first = both_passes()
    monkeypatch.delattr(runs, "list_runs")
    with mock.patch.dict(vars(problem.tiles), kinds=None):
        torch.testing.assert_close(both_passes(), first)


@pytest.mark.parametrize("change", [{"dtype": torch.float64}, {"width": 257}, {"v_width": 257}], ids=str)
def test_unsupported_inputs(change):
    problem = build(replace(SMALL, **change))
    assert not flash.supports(problem.q, problem.v)
    with pytest.raises(ValueError, match='kernel="aten"'):
        run_forward(flash, problem)


@triton.jit
def _tabulate(table, inputs, FUNCTION: tl.constexpr):
    q, kv = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    tl.store(table + 16 * q + kv, FUNCTION((0, 0, q, kv, q), inputs))


def assert_evaluates_as_torch(node, operands=(), scalars=()):
    """Inlines `node` in the place of a mask, which keeps its type, over q and kv from 0 to 15."""
    operands, index = [x.to(DEVICE) for x in operands], torch.arange(16, device=DEVICE)
    inlined = codegen.inline(Scoring(1.0, node, SCORE, operands, scalars), {})
    table = torch.empty(16, 16, dtype=node.dtype, device=DEVICE)
    _tabulate[(1,)](table, inlined.inputs, inlined.mask)
    expected = expr.Values({"q": index[:, None], "kv": index[None, :]}, operands, scalars)(node)
    torch.testing.assert_close(table, expected.expand(16, 16), equal_nan=True, msg=lambda text: f"{node}: {text}")


REALS = [-INF, -7.5, -3, -2, -1, -0.3, 0, 1e-3, 0.1, 0.5, 1, 2, 3, 6.25, 20, math.nan]
INTEGERS = [-70, -9, -8, -3, -2, -1, 1, 2, 3, 4, 5, 8, 13, 31, 63, 100]
SAMPLES = {torch.float32: REALS, torch.float64: REALS, torch.int64: INTEGERS, torch.int8: INTEGERS}
SAMPLES[torch.bool] = [False, True] * 8


@pytest.mark.parametrize("dtype", SAMPLES, ids=str)
def test_every_op(dtype):
    for node in every_op(load(0, [Q], dtype), load(0, [KV], dtype)):
        assert_evaluates_as_torch(node, [torch.tensor(SAMPLES[dtype], dtype=dtype)])


@pytest.mark.parametrize(
    "node",
    [
        *(apply(op, DISTANCE, divisor) for op in ("floordiv", "mod") for divisor in (1, 4, -4, 3, 2**40)),
        *(apply("pow", real(DISTANCE), exponent) for exponent in (2, 3, -1, 0.5)),
        apply("pow", apply("sub", Q, 8), KV),
        apply("pow", apply("sub", apply("mod", Q, 3), 1), apply("mul", KV, 13)),
        apply("mul", apply("mul", DISTANCE, 2**20), apply("mul", Q, 2**20)),
        apply("add", DISTANCE, 2**31 - 1),
        apply("where", apply("lt", Q, KV), -(2**63), Q),
        apply("where", apply("lt", Q, KV), -INF, const(INF, torch.float32)),
        apply("mul", cast(DISTANCE, torch.float64), 1 + 1e-12),
        apply("mul", expr.scalar(0), apply("add", expr.scalar(1), expr.scalar(2))),
        cast(apply("div", real(DISTANCE), 3), torch.int64),
        cast(DISTANCE, torch.bool),
        real(apply("lt", Q, KV)),
        *(
            cast(apply("add", real(DISTANCE), 2**bits + 8), dtype)
            for bits, dtype in [(8, torch.bfloat16), (11, torch.float16)]
        ),
        load(0, [DISTANCE, apply("mul", KV, -(2**33))], torch.bfloat16),
        TRUE,
    ],
    ids=repr,
)
def test_expression(node):
    assert_evaluates_as_torch(node, [torch.randn(3, 9).bfloat16().T], (2**20, 2**40, 1))


def test_offsets_beyond_32_bits():
    """The storage is never filled, so that only the pages in use take memory."""
    storage = torch.empty(2**31 + 2**13, dtype=torch.uint8, device=DEVICE)
    operand = storage.as_strided((3, 16), (2**30, 1)).copy_(torch.arange(48).view(3, 16))
    assert_evaluates_as_torch(load(0, [Q, KV], torch.uint8), [operand])


def test_a_window_is_computed_in_32_bits():
    scoring = build(CASES["window"]).scoring
    assert "int64" not in inspect.getsource(codegen.inline(scoring, {}).mask.fn)
