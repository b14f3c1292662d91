"""Cases for any `Kernel` module, and a dense float64 reference to check it against.

``check(kernel, CASES[name])`` compares out, lse and every gradient. ``replace(case, dtype=...)`` varies one.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from cp_compile.ir import expr
from cp_compile.ir.expr import KV, ROW, TRUE, B, Expr, H, Q, apply, cast, load
from cp_compile.kernels import noise
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.interface import ALL, Kind, Scoring, Sums, Tiles, Upstream

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SCORE = expr.var("score", torch.float32)
CAUSAL = apply("le", KV, Q)
#: The largest error allowed, as a fraction of the largest expected value: a few roundings.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Case:
    """Blocks are (first position, length). The defaults hold every kind of tile under a causal mask."""

    q_blocks: tuple = ((128, 37), (165, 128))
    kv_blocks: tuple = ((0, 128), (165, 128), (140, 9))
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    width: int = 16
    v_width: int | None = None
    dtype: torch.dtype = torch.float32
    mask: Expr = CAUSAL
    score: Expr = SCORE
    operands: Callable = tuple  # makes the operands, on the CPU
    learned: tuple = ()  # the operands that get a gradient
    scalars: tuple = ()
    first_head: int = 0
    dropout: float = 0.0
    grad_lse: bool = True
    layout: Callable = lambda x: x  # gives q, k, v and grad_out their strides


class Problem(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    tiles: Tiles
    scoring: Scoring
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None


def build(case, device=DEVICE):
    torch.manual_seed(0)
    sides = case.q_blocks, case.kv_blocks
    positions = [torch.cat([torch.arange(n) + first for first, n in side]).to(device) for side in sides]
    borders = [[0, *itertools.accumulate(n for _, n in side)] for side in sides]

    def random(heads, side, width):
        return case.layout(torch.randn(case.batch, heads, borders[side][-1], width).to(device, case.dtype))

    v_width = case.v_width or case.width
    q, grad_out = random(case.heads, 0, case.width), random(case.heads, 0, v_width)
    k, v = random(case.kv_heads, 1, case.width), random(case.kv_heads, 1, v_width)
    grad_lse = torch.randn(q.shape[:3]).to(device, lse_dtype(q)) if case.grad_lse else None
    scoring = Scoring(
        scale=case.width**-0.5,
        mask=case.mask,
        score=case.score,
        operands=[x.to(device) for x in case.operands()],
        scalars=case.scalars,
        first_head=case.first_head,
        dropout=case.dropout,
        seed=torch.tensor(-0x1234_5678_9ABC_DEF1, device=device) if case.dropout else None,
    )
    tiles = Tiles(*positions, *borders, kinds=torch.empty(0))
    visible = scoring.on(tiles, q, ALL, ALL, ALL)(case.mask).cpu()
    batch = case.batch if "b" in case.mask.variables else 1
    visible = visible.expand(batch, case.heads, q.shape[2], k.shape[2])
    return Problem(q, k, v, replace(tiles, kinds=classify(visible, *borders)), scoring, grad_out, grad_lse)


def lse_dtype(q):
    return torch.promote_types(q.dtype, torch.float32)


def classify(visible, q_borders, kv_borders):
    def kind(tile):
        if tile.all() or not tile.any():
            return Kind.FULL if tile.any() else Kind.EMPTY
        causal = tile.shape[1] == tile.shape[2] and tile.equal(torch.ones_like(tile).tril())
        return Kind.CAUSAL if causal else Kind.PARTIAL

    rows, columns = ([slice(*pair) for pair in itertools.pairwise(x)] for x in (q_borders, kv_borders))
    kinds = [[[kind(entry[:, r, c]) for c in columns] for r in rows] for entry in visible]
    return torch.tensor(kinds, dtype=torch.uint8)


def reference(problem, learned=()):
    """Out, lse and the gradients, by name. The score function runs in the types that it states."""
    q, k, v = (x.double().requires_grad_() for x in problem[:3])
    scoring = problem.scoring
    operands = [x.double().requires_grad_() if n in learned else x for n, x in enumerate(scoring.operands)]
    variables = dict(scoring.on(problem.tiles, q, ALL, ALL, ALL).variables)
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ keys.mT * scoring.scale
    visible = expr.Values(variables, operands, scoring.scalars)(scoring.mask).expand_as(scores)

    # The score function sees visible entries only, so that autograd meets no NaN of a hidden one.
    variables = {name: x.expand_as(scores)[visible] for name, x in (variables | {"score": scores}).items()}
    scored = expr.Values(variables, operands, scoring.scalars)(scoring.score).double()
    logits = torch.full_like(scores, -math.inf).masked_scatter(visible, scored.expand(int(visible.sum())))
    blind = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    if scoring.dropout:
        at = scoring.on(problem.tiles, q, ALL, ALL, ALL).variables
        kept = noise.uniform(scoring.seed, [at[name] for name in ("b", "h", "q", "kv")]) >= scoring.dropout
        weights = weights * kept / ((1 - scoring.dropout) or 1)
    out = weights @ values

    loss = (out * problem.grad_out).sum()
    if problem.grad_lse is not None:
        loss = loss + (lse.nan_to_num(neginf=0) * problem.grad_lse).sum()
    leaves = {"dq": q, "dk": k, "dv": v} | {f"d{n}": operands[n] for n in learned}
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {"out": out.detach(), "lse": lse.detach()} | dict(zip(leaves, grads))


def run_forward(kernel, problem):
    result = Accumulator.attention(problem.q, problem.v.shape[-1])
    kernel.forward(*problem[:5], result)
    out, lse = result.result()
    assert not out[lse.isneginf()].any(), "a row that sees no key must be zero"
    return {"out": out, "lse": lse}


def run_backward(kernel, problem, out, lse, learned=()):
    """The gradients, given `out` and `lse` over all keys."""
    q, k, v, tiles, scoring, grad_out, grad_lse = problem
    upstream = Upstream(grad_out, out.to(q.dtype), lse.nan_to_num(neginf=0).to(lse_dtype(q)), grad_lse)
    operand_grads = {n: upstream.lse.new_zeros(scoring.operands[n].shape) for n in learned}
    sums = Sums(Accumulator.gradients(q), Accumulator.gradients(k, v), operand_grads)
    kernel.backward(q, k, v, upstream, tiles, scoring, sums)
    grads = dict(zip(("dq", "dk", "dv"), (*sums.dq.result(), *sums.dkv.result())))
    return grads | {f"d{n}": grad for n, grad in operand_grads.items()}


def assert_matches(actual, expected, dtype):
    for name, x in actual.items():
        largest = expected[name].nan_to_num(neginf=0).abs().max().item()
        torch.testing.assert_close(
            x.double(),
            expected[name],
            rtol=0,
            atol=TOLERANCE[dtype] * largest,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def check(kernel, case, device=DEVICE):
    problem = build(case, device)
    expected = reference(problem, case.learned)
    assert_matches(run_forward(kernel, problem), expected, case.dtype)
    grads = run_backward(kernel, problem, expected["out"], expected["lse"], case.learned)
    assert_matches(grads, expected, case.dtype)


def real(x):
    return cast(x, torch.float32)


def every_op(a, b):
    """Each pointwise op that suits the type of `a` and `b`, applied to them."""
    logic, reals = {"and", "or", "xor", "not"}, {"exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos"}
    unary = reals | {"neg", "abs", "floor", "not"}
    if a.dtype == torch.bool:
        ops = logic | {"add", "mul", "min", "max", "eq", "lt", "le"}
    else:
        ops = set(expr.POINTWISE) - (logic if a.dtype.is_floating_point else reals | {"div"})
    operands = dict.fromkeys(unary, (a,)) | {"where": (apply("lt", a, b), a, b)}
    return [apply(op, *operands.get(op, (a, b))) for op in sorted(ops)]


def add_up(*terms):
    return terms[0] if len(terms) == 1 else apply("add", terms[0], add_up(*terms[1:]))


def _table(number, *indices):
    return load(number, indices, torch.float32)


def _sequence_major(x):
    """Strides as after a fused projection: heads inside rows, with gaps."""
    return torch.cat([x, x], -1).transpose(1, 2).contiguous().transpose(1, 2)[..., x.shape[-1] :]


DISTANCE = apply("sub", Q, KV)
SMALL = Case(q_blocks=((20, 23),), kv_blocks=((0, 40),))
#: No block is short, so that masked tiles too can be read through descriptors.
UNSHARDED = Case(q_blocks=((128, 128),), kv_blocks=((0, 128), (128, 128)))
#: Fields of a case with a learned bias for each distance.
RELATIVE_BIAS = {
    "score": apply("add", SCORE, _table(0, DISTANCE)),
    "operands": lambda: [torch.randn(512)],
    "learned": (0,),
}
_DOCUMENT = [load(0, [B, position], torch.int32) for position in (Q, KV)]

CASES = {
    "causal": Case(),
    "unmasked": Case(mask=TRUE, kv_blocks=((0, 128), (300, 128), (200, 1)), grad_lse=False),
    "grouped_heads": replace(SMALL, batch=2, heads=4, kv_heads=2, v_width=24, layout=_sequence_major),
    "shared_batch": replace(SMALL, batch=2, layout=lambda x: x[:1].expand_as(x)),
    "one_query": Case(q_blocks=((200, 1),)),
    "blind_rows": Case(q_blocks=((0, 5), (10, 30)), kv_blocks=((25, 30), (90, 4))),
    "nothing_visible": Case(q_blocks=((0, 5),), kv_blocks=((25, 30),)),
    "window": Case(mask=apply("and", CAUSAL, apply("lt", DISTANCE, expr.scalar(0))), scalars=(50,)),
    "documents": Case(
        batch=2,
        mask=apply("eq", *_DOCUMENT),
        operands=lambda: [(torch.arange(293) >= torch.tensor([[165], [100]])).int()],
    ),
    "dense_mask": replace(
        SMALL,
        heads=2,
        mask=load(0, [H, ROW, KV], torch.bool),
        operands=lambda: [torch.rand(40, 23, 2).permute(2, 1, 0) < 0.5],
    ),
    "soft_cap": Case(score=apply("mul", apply("tanh", apply("div", SCORE, 2)), 2)),
    "alibi": replace(
        SMALL,
        heads=2,
        first_head=3,
        score=apply("sub", SCORE, apply("mul", _table(0, H), real(DISTANCE))),
        operands=lambda: [torch.rand(5) / 8],
        learned=(0,),
    ),
    "learned_biases": Case(
        score=add_up(
            apply("mul", SCORE, _table(0)),
            _table(1, B, H, ROW, KV),
            _table(2, DISTANCE),
            apply("mul", _table(3, Q), _table(3, KV)),
        ),
        operands=lambda: [torch.tensor(0.7), torch.randn(1, 1, 165, 293), torch.randn(50), torch.randn(293)],
        learned=(0, 1, 2, 3),
    ),
    "infinite_bias": replace(
        SMALL, mask=TRUE, score=apply("add", SCORE, apply("where", apply("lt", DISTANCE, 25), -math.inf, real(B)))
    ),
    "nan_where_hidden": replace(
        SMALL,
        score=apply("mul", apply("mul", SCORE, _table(0, H)), apply("sqrt", real(DISTANCE))),
        operands=lambda: [torch.tensor([0.3])],
        learned=(0,),
    ),
    "dropout": Case(dropout=0.3),
    "dropout_by_head": replace(SMALL, batch=2, heads=2, first_head=5, dropout=0.5),
}
