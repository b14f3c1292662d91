"""Flash attention over a list of tiles: the forward kernel, and the kernels for dq and for dk and dv.

A program keeps OUTER rows of one buffer and sweeps over the other buffer, INNER rows at a step. The
outer rows are queries, except in `dkdv_kernel`, whose tiles are transposed.

Each kernel takes a tensor descriptor, or None, for each tensor that it multiplies. These
are arguments of their own, because Triton 3.6 cannot launch with a descriptor inside a tuple.

``at`` is the tuple ``(b, h, q, kv, row)`` of a tile's variables. The last three are vectors that lie
along their own axis of the tile. A logit is the softmax's input, times ``call.unit``.

A kernel that `resumes` finds the results for other tiles in its outputs, and adds to them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cp_compile.kernels import interface
from cp_compile.kernels.flash.arithmetic import LOWEST, dot, draw, narrow

TILE = tl.constexpr(interface.TILE)
LOG2_E = tl.constexpr(1.4426950408889634)


class Strided(NamedTuple):
    """A ``(batch, head, row, width)`` tensor whose last stride is 1."""

    pointer: Any
    batch: int
    head: int
    row: int
    alignment: tl.constexpr  # divides the three strides
    width: tl.constexpr
    padded_width: tl.constexpr


class Call(NamedTuple):
    """What the three kernels share.

    Triton 3.6 loses the constants of an inner tuple unless a constant field follows it, as `mask` does.
    """

    q: Strided
    k: Strided
    v: Strided
    q_positions: Any
    kv_positions: Any
    queries: int
    heads: int
    group: tl.constexpr  # query heads per key head
    first_head: int
    scale: float
    precision: tl.constexpr
    # LOG2_E saves a product per weight. A score function needs 1, lest it turn finfo.min into -inf.
    unit: tl.constexpr
    seed: Any  # None without dropout
    least_kept: int  # the lowest draw that keeps a weight
    kept_scale: float
    # None in the forward pass. `dq_kernel` fills the two vectors, which have an entry per query.
    grad_out: Any
    shifts: Any  # lse as a logit
    deltas: Any  # what the softmax's backward subtracts from each weight's gradient
    inputs: Any  # what the generated functions read; they are described in `codegen`
    mask: Any
    score: Any
    slope: Any
    add_operand_grads: Any


class Runs(NamedTuple):
    """The device form of a tile list; see `runs.list_runs`."""

    blocks: Any
    offsets: Any
    bounds: Any
    batch_stride: tl.constexpr  # 0 if all batch entries share one list, else 1
    ragged: tl.constexpr  # whether any inner block is short


@triton.jit
def _addresses(x: Strided, batch: tl.tensor, head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr) -> Any:
    # Triton sees only whether 16 divides an argument. Rounding shows it the smaller factors.
    row = x.row // x.alignment * x.alignment
    origin = (batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head) // x.alignment * x.alignment
    corner = x.pointer + origin + tl.cast(start, tl.int64) * row
    return corner + (tl.arange(0, ROWS)[:, None] * row + tl.arange(0, x.padded_width)[None, :])


@triton.jit
def _load(x: Strided, batch: tl.tensor, head: tl.tensor, start: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The rows from `start` on, with zeros outside."""
    mask = inside[:, None] & (tl.arange(0, x.padded_width) < x.width)[None, :]
    return tl.load(_addresses(x, batch, head, start, inside.shape[0]), mask, 0.0)


@triton.jit
def _fetch(
    x: Strided, descriptor: tl.tensor_descriptor, batch: tl.tensor, head: tl.tensor, start: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The rows from `start` on, with anything outside. That suits outer rows, none of which affects another."""
    if descriptor is None:
        rows = _load(x, batch, head, start, inside)
    else:
        rows = descriptor.load([batch, head, start, 0]).reshape(inside.shape[0], x.padded_width)
    return rows


@triton.jit
def _store(x: Strided, batch: tl.tensor, head: tl.tensor, start: tl.tensor, inside: tl.tensor, rows: tl.tensor) -> None:
    mask = inside[:, None] & (tl.arange(0, x.padded_width) < x.width)[None, :]
    addresses = _addresses(x, batch, head, start, inside.shape[0])
    tl.store(addresses, narrow(rows, x.pointer.dtype.element_ty), mask)


@triton.jit
def _per_query(call: Call, batch: tl.tensor, head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr) -> Any:
    """Offsets into a contiguous ``(batch, head, query)`` tensor."""
    return (batch.to(tl.int64) * call.heads + head) * call.queries + start + tl.arange(0, ROWS)


@triton.jit
def _locate(runs: Runs, blocks: tl.tensor, heads: tl.tensor, OUTER: tl.constexpr) -> tl.tuple:
    """This program's batch entry and head, its list of runs, and its rows' bounds, which may cross."""
    program = tl.program_id(0)
    part, program = program % (TILE // OUTER), program // (TILE // OUTER)
    block, program = program % blocks, program // blocks
    head, batch = program % heads, program // heads
    start, stop = tl.load(runs.blocks + 2 * block) + part * OUTER, tl.load(runs.blocks + 2 * block + 1)
    return batch, head, runs.offsets + 2 * (batch * runs.batch_stride * blocks + block), start, stop


@triton.jit
def _is_idle(offsets: tl.tensor, start: tl.tensor, stop: tl.tensor, resumes: tl.tensor) -> tl.tensor:
    return (start >= stop) | ((resumes != 0) & (tl.load(offsets) == tl.load(offsets + 2)))


@triton.jit
def _finish(x: Strided, place: tl.tuple, rows: tl.tensor, resumes: tl.tensor) -> None:
    """Write a gradient's `rows`, or add them to what is there."""
    batch, head, start, inside = place
    if resumes:
        rows += _load(x, batch, head, start, inside).to(tl.float32)
    _store(x, batch, head, start, inside, rows)


@triton.jit
def _sweep(
    STEP: tl.constexpr,
    state: tl.tuple,
    fixed: tl.tuple,
    call: Call,
    runs: Runs,
    place: tl.tuple,
    x_descriptor: tl.tensor_descriptor,
    y_descriptor: tl.tensor_descriptor,
    INNER: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold STEP over the inner rows: first the runs that need no mask, then the others.

    The rows x and y are k and v, or BY_KEYS they are q and grad_out, of each query head of the group.
    """
    batch, head, offsets = place
    for masked in tl.static_range(2):
        for member in range(call.group if BY_KEYS else 1):
            q_head = head * call.group + member if BY_KEYS else head
            inner_head = q_head if BY_KEYS else head // call.group
            for run in range(tl.load(offsets + masked), tl.load(offsets + masked + 1)):
                stop = tl.load(runs.bounds + 2 * run + 1)
                for start in range(tl.load(runs.bounds + 2 * run), stop, INNER):
                    # A descriptor would read past a short block, and a weight of 0 does not cancel an infinity.
                    if masked and runs.ragged:
                        inside = tl.arange(0, INNER) < stop - start
                        x = _load(call.q if BY_KEYS else call.k, batch, inner_head, start, inside)
                        y = _load(call.grad_out if BY_KEYS else call.v, batch, inner_head, start, inside)
                    else:
                        inside = tl.full((INNER,), 1, tl.int1)
                        x = _fetch(call.q if BY_KEYS else call.k, x_descriptor, batch, inner_head, start, inside)
                        y = _fetch(call.grad_out if BY_KEYS else call.v, y_descriptor, batch, inner_head, start, inside)
                    state = STEP(state, fixed, call, (batch, q_head, start, inside, x, y), masked)
    return state


@triton.jit
def _variables(
    call: Call,
    batch: tl.tensor,
    head: tl.tensor,
    q_start: tl.tensor,
    kv_start: tl.tensor,
    shape: tl.constexpr,
    Q_AXIS: tl.constexpr,
) -> tl.tuple:
    rows = tl.expand_dims(tl.arange(0, shape[Q_AXIS]), 1 - Q_AXIS)
    columns = tl.expand_dims(tl.arange(0, shape[1 - Q_AXIS]), Q_AXIS)
    q = tl.load(call.q_positions + q_start).to(tl.int32) + rows
    kv = tl.load(call.kv_positions + kv_start).to(tl.int32) + columns
    return batch, head + call.first_head, q, kv, q_start + rows


@triton.jit
def _logits(call: Call, dots: tl.tensor, at: tl.tuple, inside: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    logits = tl.broadcast(call.score(dots * (call.scale * call.unit), at, call.inputs), dots)[0]
    if MASKED:
        logits = tl.where(inside[None, :] & call.mask(at, call.inputs), logits, float("-inf"))
    return logits


@triton.jit
def _exp(call: Call, logits: tl.tensor) -> tl.tensor:
    return tl.exp2(logits * (LOG2_E / call.unit))


@triton.jit
def _drop(call: Call, x: tl.tensor, at: tl.tuple) -> tl.tensor:
    if call.seed is not None:
        x = tl.where(draw(tl.load(call.seed), at) >= call.least_kept, x * call.kept_scale, 0.0)
    return x


@triton.jit
def _forward_step(state: tl.tuple, fixed: tl.tuple, call: Call, inner: tl.tuple, MASKED: tl.constexpr) -> tl.tuple:
    out, peak, total = state
    q_start, q = fixed
    batch, head, start, inside, k, v = inner
    dots = dot(q, tl.trans(k), None, call.precision)
    at = _variables(call, batch, head, q_start, start, dots.shape, 0)
    logits = _logits(call, dots, at, inside, MASKED)
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = _exp(call, logits - new_peak[:, None]), _exp(call, peak - new_peak)
    out = dot(_drop(call, weights, at), v, out * decay[:, None], call.precision)
    return out, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["blocks", "resumes"])
def forward_kernel(
    call: Call,
    runs: Runs,
    blocks: tl.tensor,
    q_descriptor: tl.tensor_descriptor,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    out: Strided,
    lse: tl.tensor,
    resumes: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    batch, head, offsets, start, stop = _locate(runs, blocks, call.heads, OUTER)
    if _is_idle(offsets, start, stop, resumes):
        return
    inside = tl.arange(0, OUTER) < stop - start
    fixed = start, _fetch(call.q, q_descriptor, batch, head, start, inside)
    # A finite peak keeps -inf - -inf away from rows that have seen no key yet.
    peak, total = tl.full((OUTER,), LOWEST, tl.float32), tl.full((OUTER,), 0, tl.float32)
    state = tl.full((OUTER, out.padded_width), 0, tl.float32), peak, total
    weighted, peak, total = _sweep(
        _forward_step, state, fixed, call, runs, (batch, head, offsets), k_descriptor, v_descriptor, INNER, False
    )
    lse += _per_query(call, batch, head, start, OUTER)
    peak /= call.unit
    if resumes:  # what is there counts as one more key, whose logit is its lse
        earlier = tl.load(lse, inside, float("-inf"))
        new_peak = tl.maximum(peak, earlier)
        decay, weight = tl.exp(peak - new_peak), tl.exp(earlier - new_peak)
        weighted = weighted * decay[:, None] + _load(out, batch, head, start, inside).to(tl.float32) * weight[:, None]
        peak, total = new_peak, total * decay + weight
        tl.debug_barrier()  # several threads may read one lse
    _store(out, batch, head, start, inside, weighted * tl.where(total == 0, 0.0, 1 / total)[:, None])
    tl.store(lse, peak + tl.log(total), inside)


@triton.jit
def _dq_step(dq: tl.tensor, fixed: tl.tuple, call: Call, inner: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    q_start, q_inside, q, grad_out, shift, delta = fixed
    batch, head, start, inside, k, v = inner
    dots = dot(q, tl.trans(k), None, call.precision)
    at = _variables(call, batch, head, q_start, start, dots.shape, 0)
    weights = _exp(call, _logits(call, dots, at, inside, MASKED) - shift[:, None])
    grad = weights * (_drop(call, dot(grad_out, tl.trans(v), None, call.precision), at) - delta[:, None])
    call.add_operand_grads(tl.where(q_inside[:, None], grad, 0.0), dots * call.scale, at, call.inputs)
    return dot(call.slope(grad, dots * call.scale, at, call.inputs), k, dq, call.precision)


@triton.jit(do_not_specialize=["blocks", "resumes"])
def dq_kernel(
    call: Call,
    runs: Runs,
    blocks: tl.tensor,
    q_descriptor: tl.tensor_descriptor,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    grad_descriptor: tl.tensor_descriptor,
    out: Strided,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    dq: Strided,
    resumes: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    batch, head, offsets, start, stop = _locate(runs, blocks, call.heads, OUTER)
    if _is_idle(offsets, start, stop, resumes):
        return
    inside = tl.arange(0, OUTER) < stop - start
    queries = _per_query(call, batch, head, start, OUTER)
    grad_out = _fetch(call.grad_out, grad_descriptor, batch, head, start, inside)
    delta = tl.sum(grad_out.to(tl.float32) * _load(out, batch, head, start, inside).to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + queries, inside, 0.0)
    shift = tl.maximum(tl.load(lse + queries, inside, 0.0) * call.unit, LOWEST, tl.PropagateNan.ALL)
    tl.store(call.shifts + queries, shift, inside)
    tl.store(call.deltas + queries, delta, inside)
    fixed = start, inside, _fetch(call.q, q_descriptor, batch, head, start, inside), grad_out, shift, delta
    total = tl.full((OUTER, dq.padded_width), 0, tl.float32)
    total = _sweep(_dq_step, total, fixed, call, runs, (batch, head, offsets), k_descriptor, v_descriptor, INNER, False)
    _finish(dq, (batch, head, start, inside), total * call.scale, resumes)


@triton.jit
def _dkdv_step(state: tl.tuple, fixed: tl.tuple, call: Call, inner: tl.tuple, MASKED: tl.constexpr) -> tl.tuple:
    dk, dv = state
    kv_start, k, v = fixed
    batch, head, start, inside, q, grad_out = inner
    queries = _per_query(call, batch, head, start, inside.shape[0])
    shift, delta = tl.load(call.shifts + queries, inside, 0.0), tl.load(call.deltas + queries, inside, 0.0)
    dots = dot(k, tl.trans(q), None, call.precision)
    at = _variables(call, batch, head, start, kv_start, dots.shape, 1)
    weights = _exp(call, _logits(call, dots, at, inside, MASKED) - shift[None, :])
    dv = dot(_drop(call, weights, at), grad_out, dv, call.precision)
    grad = weights * (_drop(call, dot(v, tl.trans(grad_out), None, call.precision), at) - delta[None, :])
    return dot(call.slope(grad, dots * call.scale, at, call.inputs), q, dk, call.precision), dv


@triton.jit(do_not_specialize=["blocks", "resumes"])
def dkdv_kernel(
    call: Call,
    runs: Runs,
    blocks: tl.tensor,
    q_descriptor: tl.tensor_descriptor,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    grad_descriptor: tl.tensor_descriptor,
    dk: Strided,
    dv: Strided,
    resumes: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    batch, head, offsets, start, stop = _locate(runs, blocks, call.heads // call.group, OUTER)
    if _is_idle(offsets, start, stop, resumes):
        return
    inside = tl.arange(0, OUTER) < stop - start
    k = _fetch(call.k, k_descriptor, batch, head, start, inside)
    v = _fetch(call.v, v_descriptor, batch, head, start, inside)
    state = tl.full(k.shape, 0, tl.float32), tl.full(v.shape, 0, tl.float32)
    state = _sweep(
        _dkdv_step, state, (start, k, v), call, runs, (batch, head, offsets), q_descriptor, grad_descriptor, INNER, True
    )
    _finish(dk, (batch, head, start, inside), state[0] * call.scale, resumes)
    _finish(dv, (batch, head, start, inside), state[1], resumes)
