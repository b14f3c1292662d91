"""PyTorch's fused attention ops, run on the few large rectangles that cover the tiles."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.interface import ALL, Kind, Scoring, Sums, Tiles, Upstream
from cp_compile.kernels.rectangles import Limits, Rectangle, cover
from cp_compile.kernels.wire import Piece

cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

#: A rectangle whose mask must be built is kept small.
LIMITS = Limits(full=(sys.maxsize, sys.maxsize), partial=(16, 16), takes_causal_squares=True)
#: At least as many as any processor's vectors have.
LANES = 32
_STRIP = 256


class Op(NamedTuple):
    """A fused attention op, without dropout."""

    #: From q, k, v, whether it is causal, an additive mask or None, and the scale, to out and lse.
    forward: Callable[..., Sequence[Tensor]]
    #: From grad_out, q, k, v, out, lse and the same three options, to dq, dk and dv.
    backward: Callable[..., Sequence[Tensor]]


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> Any:
    return cpu_flash(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)


def _cpu_backward(*args: Any) -> Any:
    *tensors, causal, mask, scale = args
    return cpu_flash_backward(*tensors, 0.0, causal, attn_mask=mask, scale=scale)


_CPU = Op(_cpu_forward, _cpu_backward)


def supports(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    return scoring.score.op == "var" and not scoring.dropout and q.shape[-1] == v.shape[-1]


def would_drop_a_nan(q: Tensor, k: Tensor, tiles: Tiles) -> bool:
    """With fewer keys than a vector has lanes, the CPU's op takes a row of NaN scores for a masked one."""
    is_narrow = any(part.columns.stop - part.columns.start < LANES for part in cover(tiles, LIMITS))
    return is_narrow and not math.isfinite(q.sum(dtype=torch.float32) + k.sum(dtype=torch.float32))


def _calls(tiles: Tiles, op: Op) -> Iterator[Rectangle]:
    """The CPU's op skips keys 512 at a time, so it does a small causal square faster as strips of columns."""
    for part in cover(tiles, LIMITS):
        side = part.rows.stop - part.rows.start
        count = round(side / _STRIP) if op is _CPU and part.kind == Kind.CAUSAL and side <= 6 * _STRIP else 1
        if count <= 1:
            yield part
            continue
        for start, stop in itertools.pairwise(number * side // count for number in range(count + 1)):
            rows = slice(part.rows.start + start, part.rows.stop)
            yield part._replace(rows=rows, columns=slice(part.columns.start + start, part.columns.start + stop))


def _mask(q: Tensor, part: Rectangle, tiles: Tiles, scoring: Scoring) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The additive mask of a partial rectangle, and its rows that see nothing."""
    if part.kind != Kind.PARTIAL:
        return None, None
    seen = scoring.on(tiles, q, part.batch, part.rows, part.columns)(scoring.mask)
    seen = seen.expand(-1, -1, part.rows.stop - part.rows.start, part.columns.stop - part.columns.start)
    return torch.where(seen, q.new_zeros(()), -math.inf), ~seen.any(-1)


def cpu_has_native(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies half-precision matrices in hardware."""
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _native(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A CPU that emulates half precision is several times faster in float32."""
    if tensors[0].is_cpu and tensors[0].element_size() == 2 and not cpu_has_native(tensors[0].dtype):
        return tuple(x.float() for x in tensors)
    return tensors


def forward(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, result: Accumulator, op: Op = _CPU
) -> None:
    q, k, v = _native(q, k, v)
    for part in _calls(tiles, op):
        batch, rows, columns, kind = part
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
        batch, rows, columns, kind = part
        queries, grad_out, out, lse = _cut(batch, rows, q, *by_row)
        tensors = grad_out, queries, *_cut(batch, columns, k, v), out, lse
        mask, _ = _mask(q, part, tiles, scoring)
        dq, dk, dv = op.backward(*tensors, kind == Kind.CAUSAL, mask, scoring.scale)
        sums.dq.add(Piece([dq], batch.start or 0, 0, rows.start))
        sums.dkv.add(Piece([dk, dv], batch.start or 0, 0, columns.start))


def _cut(batch: slice, rows: slice, *tensors: Tensor) -> Sequence[Tensor]:
    is_all = batch == ALL and rows.stop - rows.start == tensors[0].shape[2]
    return tensors if is_all else [x[batch, :, rows] for x in tensors]
