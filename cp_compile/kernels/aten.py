"""PyTorch's fused attention ops, run on the few large rectangles that cover the tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile import torch_internals as internals
from cp_compile.kernels.interface import ALL, Kind, Scoring, Sums, Tiles, Upstream
from cp_compile.kernels.total import Total
from cp_compile.kernels.wire import Piece

#: The most tiles along each side of a rectangle whose mask must be built.
_MASKED_SIDE = 16
#: At least as many as any processor's vectors have.
_LANES = 32
_STRIP = 256


class Rectangle(NamedTuple):
    kind: Kind
    batch: slice
    rows: slice
    columns: slice


class Op(NamedTuple):
    """A fused attention op, without dropout."""

    #: From q, k, v, whether it is causal, an additive mask or None, and the scale, to out and lse.
    forward: Callable[..., Sequence[Tensor]]
    #: From grad_out, q, k, v, out, lse and the same three options, to dq, dk and dv.
    backward: Callable[..., Sequence[Tensor]]


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> Any:
    return internals.cpu_flash(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)


def _cpu_backward(*args: Any) -> Any:
    *tensors, causal, mask, scale = args
    return internals.cpu_flash_backward(*tensors, 0.0, causal, attn_mask=mask, scale=scale)


_CPU = Op(_cpu_forward, _cpu_backward)


def supports(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    return scoring.score.op == "var" and not scoring.dropout and q.shape[-1] == v.shape[-1]


def would_drop_a_nan(q: Tensor, k: Tensor, tiles: Tiles) -> bool:
    """With fewer keys than a vector has lanes, the CPU's op takes a row of NaN scores for a masked one."""
    is_narrow = any(part.columns.stop - part.columns.start < _LANES for part in rectangles(tiles))
    return is_narrow and not math.isfinite(q.sum(dtype=torch.float32) + k.sum(dtype=torch.float32))


def rectangles(tiles: Tiles) -> list[Rectangle]:
    if __name__ not in tiles.derived:
        kinds = tiles.kinds.numpy()
        alike = bool((kinds == kinds[0]).all())
        lanes = [(ALL, kinds[0])] if alike else [(slice(b, b + 1), lane) for b, lane in enumerate(kinds)]
        rows, columns = tiles.q_borders, tiles.kv_borders
        tiles.derived[__name__] = [
            Rectangle(kind, batch, slice(rows[top], rows[bottom]), slice(columns[left], columns[right]))
            for batch, lane in lanes
            for kind, top, bottom, left, right in _cover(lane.copy())
        ]
    return tiles.derived[__name__]


def _calls(tiles: Tiles, op: Op) -> Iterator[Rectangle]:
    """The CPU's op skips keys 512 at a time, so it does a small causal square faster as strips of columns."""
    for part in rectangles(tiles):
        side = part.rows.stop - part.rows.start
        count = round(side / _STRIP) if op is _CPU and part.kind == Kind.CAUSAL and side <= 6 * _STRIP else 1
        if count <= 1:
            yield part
            continue
        for start, stop in itertools.pairwise(number * side // count for number in range(count + 1)):
            rows = slice(part.rows.start + start, part.rows.stop)
            yield part._replace(rows=rows, columns=slice(part.columns.start + start, part.columns.start + stop))


def _cover(kinds: np.ndarray) -> Iterator[tuple[Kind, int, int, int, int]]:
    """First the largest causal squares, then runs of one kind, joined with like runs in the rows below."""
    height, width = kinds.shape
    for i, j in np.argwhere(kinds == Kind.CAUSAL).tolist():
        n = 0
        while i + n < height and j + n < width and kinds[i + n, j + n] == Kind.CAUSAL:
            if (kinds[i + n, j : j + n] != Kind.FULL).any():
                break
            kinds[i + n, j : j + n + 1] = Kind.EMPTY
            n += 1
        if n:
            yield Kind.CAUSAL, i, i + n, j, j + n
    growing: dict[tuple[int, int, int], int] = {}
    for i, row in enumerate([*kinds, np.zeros(width, kinds.dtype)]):
        runs = []
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), width]):
            step = _MASKED_SIDE if row[start] == Kind.PARTIAL else width
            runs += [(int(row[start]), a, min(a + step, stop)) for a in range(start, stop, step) if row[start]]
        for run, top in list(growing.items()):
            if run not in runs or (run[0] == Kind.PARTIAL and i - top == _MASKED_SIDE):
                del growing[run]
                yield Kind(run[0]), top, i, run[1], run[2]
        growing = dict.fromkeys(runs, i) | growing


def _mask(q: Tensor, part: Rectangle, tiles: Tiles, scoring: Scoring) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The additive mask of a partial rectangle, and its rows that see nothing."""
    if part.kind != Kind.PARTIAL:
        return None, None
    seen = scoring.on(tiles, q, part.batch, part.rows, part.columns)(scoring.mask)
    seen = seen.expand(-1, -1, part.rows.stop - part.rows.start, part.columns.stop - part.columns.start)
    return torch.where(seen, q.new_zeros(()), -math.inf), ~seen.any(-1)


def _native(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A CPU that emulates half precision is several times faster in float32."""
    if tensors[0].is_cpu and tensors[0].element_size() == 2 and not internals.cpu_has_native(tensors[0].dtype):
        return tuple(x.float() for x in tensors)
    return tensors


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, result: Total, op: Op = _CPU) -> None:
    q, k, v = _native(q, k, v)
    for part in _calls(tiles, op):
        kind, batch, rows, columns = part
        mask, blind = _mask(q, part, tiles, scoring)
        tensors = *_cut(batch, rows, q), *_cut(batch, columns, k, v)
        out, lse = op.forward(*tensors, kind == Kind.CAUSAL, mask, scoring.scale)
        lse = lse if blind is None else lse.masked_fill(blind, -math.inf)  # the op gives such rows 0
        result.add(Piece((out, lse), batch.start or 0, 0, rows.start))


def backward(
    q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, tiles: Tiles, scoring: Scoring, sums: Sums, op: Op = _CPU
) -> None:
    q, k, v, *by_row = _native(q, k, v, upstream.grad_out, upstream.out, upstream.lse)
    for part in _calls(tiles, op):
        kind, batch, rows, columns = part
        queries, grad_out, out, lse = _cut(batch, rows, q, *by_row)
        tensors = grad_out, queries, *_cut(batch, columns, k, v), out, lse
        mask, _ = _mask(q, part, tiles, scoring)
        dq, dk, dv = op.backward(*tensors, kind == Kind.CAUSAL, mask, scoring.scale)
        sums.dq.add(Piece([dq], batch.start or 0, 0, rows.start))
        sums.dkv.add(Piece([dk, dv], batch.start or 0, 0, columns.start))


def _cut(batch: slice, rows: slice, *tensors: Tensor) -> Sequence[Tensor]:
    is_all = batch == ALL and rows.stop - rows.start == tensors[0].shape[2]
    return tensors if is_all else [x[batch, :, rows] for x in tensors]
