"""Attention as matmuls around a softmax step: every mask, score function, dtype and device.

Like tiles are joined into rectangles, and each rectangle is done a few heads at a time, in lse's dtype.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cp_compile.ir import expr
from cp_compile.kernels import softmax
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.fusion import Pointwise, run_fused
from cp_compile.kernels.interface import ALL, TILE, Kind, Scoring, Sums, Tiles, Upstream
from cp_compile.kernels.rectangles import Limits, Rectangle, cover
from cp_compile.kernels.softmax import AXES, Variant
from cp_compile.kernels.wire import Piece

#: The most blocks of queries, and of keys, in a rectangle. Rows of 1024 scores would collide in the cache.
HEIGHT, WIDTH = 8, 5
LIMITS = Limits(full=(HEIGHT, WIDTH), partial=(HEIGHT, WIDTH), takes_causal_squares=False)
#: How many scores are held at once, unless one head's rectangle has more. On the CPU they stay in cache.
CPU_SCORES, DEVICE_SCORES = 2**19, 2**24
#: A call on the CPU that computes at least this many scores compiles its pointwise steps.
FUSE_FROM = 2**23


@torch.no_grad()
def forward(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, result: Accumulator, onednn: bool = False
) -> None:
    call = _Call(q, k, v, tiles, scoring, onednn)
    plain = Variant(expr.var("score", call.dtype))
    for area in call.rectangles():
        queries = q[area.batch, :, area.rows]
        keys, values = (x[area.batch, :, area.columns] for x in (k, v))
        shapes = [(*queries.shape[:3], size) for size in (v.shape[3], 1, 1)]
        out, peak, total = (q.new_empty(shape, dtype=call.dtype) for shape in shapes)
        variant = Variant(scoring.score, scoring.mask if area.kind == Kind.PARTIAL else expr.TRUE)
        for heads, groups in call.head_chunks(area):
            query, key, value = call.widen(queries[:, heads], keys[:, groups], values[:, groups])
            scores = call.dots("score", query, key, scoring.scale)
            # The reductions stay apart: fused with the exponential, the sum doubles its cost.
            if area.kind == Kind.PARTIAL or scoring.score.op != "var":
                call.run(softmax.to_logits, variant, area, heads, score=scores)
            torch.amax(scores, 3, keepdim=True, out=peak[:, heads]).clamp_min_(torch.finfo(call.dtype).min)
            call.run(softmax.to_weights, plain, area, heads, score=scores, shift=peak[:, heads])
            torch.sum(scores, 3, keepdim=True, out=total[:, heads])
            if scoring.dropout:
                call.run(softmax.drop, plain._replace(dropout=True), area, heads, score=scores)
            call.matmul(out[:, heads], scores, value)
        out /= total.clamp_min(1)  # the peak's own weight is 1, if the row sees a key
        result.add(Piece((out, (peak + total.log()).squeeze(3)), area.batch.start, 0, area.rows.start))


@torch.no_grad()
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    upstream: Upstream,
    tiles: Tiles,
    scoring: Scoring,
    sums: Sums,
    onednn: bool = False,
) -> None:
    wanted = tuple(node for node in expr.loads(scoring.score) if node.value in sums.operands)
    call = _Call(q, k, v, tiles, scoring, onednn)
    for area in call.rectangles():
        queries = q[area.batch, :, area.rows]
        keys, values = (x[area.batch, :, area.columns] for x in (k, v))
        dq, dk, dv = (x.new_empty(x.shape, dtype=call.dtype) for x in (queries, keys, values))
        variant = Variant(
            scoring.score, scoring.mask if area.kind == Kind.PARTIAL else expr.TRUE, scoring.dropout > 0, wanted
        )
        for heads, groups in call.head_chunks(area):
            here = area.batch, heads, area.rows
            query, key, value = call.widen(queries[:, heads], keys[:, groups], values[:, groups])
            grad_out, lse = call.widen(upstream.grad_out[here], upstream.lse[here].unsqueeze(3))
            delta = (grad_out * upstream.out[here]).sum(3, keepdim=True)
            if upstream.grad_lse is not None:
                delta -= upstream.grad_lse[here].unsqueeze(3)
            scores = call.dots("score", query, key, scoring.scale)
            grads = call.dots("grad", grad_out, value, 1.0)
            tensors = {"score": scores, "grad": grads, "shift": lse, "delta": delta}
            terms = call.run(softmax.differentiate, variant, area, heads, **tensors)
            for node, index, term in zip(wanted, terms[::2], terms[1::2]):
                sums.operands[node.value].view(-1).index_add_(0, index.flatten(), term.flatten())
            add = heads.start % call.group_size > 0
            call.matmul(dq[:, heads], grads, key, scoring.scale)
            call.sum_over_queries(dk[:, groups], grads, query, scoring.scale, add)
            call.sum_over_queries(dv[:, groups], scores, grad_out, 1.0, add)
        sums.dq.add(Piece([dq], area.batch.start, 0, area.rows.start))
        sums.dkv.add(Piece([dk, dv], area.batch.start, 0, area.columns.start))


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T``."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _stack(x: Tensor, like: Tensor) -> Tensor:
    """A matrix for each key head of `like`: the rows of all its query heads, one head below the other."""
    return x.view(like.shape[0] * like.shape[1], -1, x.shape[3])


def _chunks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _length(span: slice) -> int:
    return span.stop - span.start


class _Call:
    """What one call's rectangles share: the division of the work, the buffers and the step's inputs."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, onednn: bool) -> None:
        self.onednn = onednn
        self.cover = cover(tiles, LIMITS)
        self.batch_size, self.heads = q.shape[:2]
        self.group_size, self.width = self.heads // k.shape[1], max(q.shape[3], v.shape[3])
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.budget = CPU_SCORES if q.is_cpu else DEVICE_SCORES
        scores = sum(math.prod(map(_length, area[:3])) for area in self.rectangles()) * self.heads
        self.fused = q.is_cpu and scores >= FUSE_FROM
        self.buffers: dict[str, Tensor] = {}
        self.inputs = softmax.constants(scoring, self.dtype, q.device)
        self.inputs |= {n: x.contiguous() for n, x in scoring.on(tiles, q, ALL, ALL, ALL).variables.items()}

    def _heads_at_once(self, area: Rectangle) -> int:
        rows, columns = (max(_length(span), self.width) for span in (area.rows, area.columns))
        heads = max(1, self.budget // (rows * columns))
        return min(heads, self.group_size) if self.onednn and rows * columns >= 4 * TILE**2 else heads

    def rectangles(self) -> Iterator[Rectangle]:
        """The cover, with several samples to a rectangle only where all their heads fit at once."""
        for area in self.cover:
            start, stop, _ = area.batch.indices(self.batch_size)
            for batch in _chunks(start, stop, max(1, self._heads_at_once(area) // self.heads)):
                yield area._replace(batch=batch)

    def head_chunks(self, area: Rectangle) -> Iterator[tuple[slice, slice]]:
        """Query heads with their key heads: whole groups, or a part of one."""
        count, size = self._heads_at_once(area), self.group_size
        for groups in _chunks(0, self.heads // size, max(1, count // size)):
            for heads in _chunks(groups.start * size, groups.stop * size, count):
                yield heads, groups

    def widen(self, *tensors: Tensor) -> list[Tensor]:
        return [x.to(self.dtype).contiguous() for x in tensors]

    def dots(self, name: str, x: Tensor, keys: Tensor, scale: float) -> Tensor:
        """``scale * x @ keys.mT``, in the buffer `name`. Fresh memory would cost page faults."""
        shape = (*x.shape[:3], keys.shape[2])
        if self._suits_onednn(keys):
            return onednn_linear(x.flatten(0, 2) * scale, keys[0, 0]).view(shape)
        size = math.prod(shape)
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.buffers[name] = x.new_empty(size)
        return self.matmul(self.buffers[name][:size].view(shape), x, keys.mT, scale)

    def _suits_onednn(self, keys: Tensor) -> bool:
        return self.onednn and keys.shape[:2] == (1, 1)

    def matmul(self, out: Tensor, x: Tensor, keys: Tensor, scale: float = 1.0) -> Tensor:
        """Sets `out` to ``scale * x @ keys``, each head of `x` with its key head."""
        if self._suits_onednn(keys):
            return torch.mul(onednn_linear(x.flatten(0, 2), keys[0, 0].T).view(out.shape), scale, out=out)
        _stack(out, keys).baddbmm_(_stack(x, keys), keys.flatten(0, 1), beta=0, alpha=scale)
        return out

    def sum_over_queries(self, out: Tensor, x: Tensor, y: Tensor, scale: float, add: bool) -> None:
        """Sets `out` to ``scale * x.mT @ y``, summed over the query heads of each key head, or adds that."""
        if self._suits_onednn(out):  # it would copy a transposed first operand
            product = onednn_linear(y.flatten(0, 2).T.contiguous(), x.flatten(0, 2).T).T
            (out if add else out.zero_()).add_(product, alpha=scale)
        else:
            _stack(out, out).baddbmm_(_stack(x, out).mT, _stack(y, out), beta=add, alpha=scale)

    def run(
        self, function: Pointwise, variant: Variant, area: Rectangle, heads: slice, **own: Tensor
    ) -> Sequence[Tensor]:
        """Runs `function` on the tensors `own`, and on those that `variant` reads."""
        spans = {"b": area.batch, "h": heads, "r": area.rows, "c": area.columns, "_": ALL}
        for name in softmax.inputs(variant):
            full = self.inputs[name]
            own[name] = full[tuple(spans[axis] for axis in AXES[name])] if name in AXES else full
        return run_fused(function, variant, own, AXES) if self.fused else function(variant, own)
