"""Attention as matmuls around a softmax step: every mask, score function, dtype and device.

Like tiles are joined into rectangles, and each rectangle is done a few heads at a time, in lse's dtype.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile import expr, noise
from cp_compile.expr import Expr, Values
from cp_compile.kernels.fusion import Step, run_fused
from cp_compile.kernels.interface import ALL, Gradients, Kind, Output, Scoring, Tiles, Upstream

#: The most blocks of queries, and of keys, in a rectangle.
HEIGHT, WIDTH = 4, 8
#: How many scores are held at once, unless one head's rectangle has more. On the CPU they stay in cache.
CPU_SCORES, DEVICE_SCORES = 2**19, 2**24
#: A call on the CPU that computes at least this many scores compiles its softmax step.
FUSE_FROM = 2**23

_AXES = {"score": "bhrc", "grads": "bhrc", "lse": "bhr_", "delta": "bhr_"}
_AXES |= {"b": "b___", "h": "_h__", "q": "__r_", "row": "__r_", "kv": "___c"}


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring) -> Iterator[Output]:
    call = _Call(q, k, v, tiles, scoring, wanted=())
    for area in call.rectangles():
        queries = q[area.batch, :, area.rows]
        keys, values = (x[area.batch, :, area.columns] for x in (k, v))
        out, lse = (q.new_empty(*queries.shape[:3], size, dtype=call.dtype) for size in (v.shape[3], 1))
        for heads, groups in call.head_chunks(area):
            query, key, value = call.widen(queries[:, heads], keys[:, groups], values[:, groups])
            scores = call.dots("score", query, key, scoring.scale)
            total, lse[:, heads] = call.run(_softmax, area, heads, score=scores)
            _matmul(out[:, heads], scores, value).div_(total)
        yield Output(area.batch, area.rows, out, lse.squeeze(3))


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    upstream: Upstream,
    tiles: Tiles,
    scoring: Scoring,
    operand_grads: Mapping[int, Tensor],
) -> Iterator[Gradients]:
    wanted = tuple(node for node in expr.loads(scoring.score) if node.value in operand_grads)
    call = _Call(q, k, v, tiles, scoring, wanted)
    for area in call.rectangles():
        queries = q[area.batch, :, area.rows]
        keys, values = (x[area.batch, :, area.columns] for x in (k, v))
        dq, dk, dv = (x.new_empty(x.shape, dtype=call.dtype) for x in (queries, keys, values))
        for heads, groups in call.head_chunks(area):
            here = area.batch, heads, area.rows
            query, key, value = call.widen(queries[:, heads], keys[:, groups], values[:, groups])
            grad_out, lse = call.widen(upstream.grad_out[here], upstream.lse[here].unsqueeze(3))
            delta = (grad_out * upstream.out[here]).sum(3, keepdim=True)
            if upstream.grad_lse is not None:
                delta -= upstream.grad_lse[here].unsqueeze(3)
            scores = call.dots("score", query, key, scoring.scale)
            grads = call.dots("grads", grad_out, value, 1.0)
            terms = call.run(_softmax_backward, area, heads, score=scores, grads=grads, lse=lse, delta=delta)
            for node, index, term in zip(wanted, terms[::2], terms[1::2]):
                operand_grads[node.value].view(-1).index_add_(0, index.flatten(), term.flatten())
            add = heads.start % call.group_size > 0
            _matmul(dq[:, heads], grads, key, scoring.scale)
            _sum_over_queries(dk[:, groups], grads, query, scoring.scale, add)
            _sum_over_queries(dv[:, groups], scores, grad_out, 1.0, add)
        yield Gradients(area.batch, area.rows, area.columns, dq, dk, dv)


def _stack(x: Tensor, like: Tensor) -> Tensor:
    """A matrix for each key head of `like`: the rows of all its query heads, one head below the other."""
    return x.view(like.shape[0] * like.shape[1], -1, x.shape[3])


def _matmul(out: Tensor, x: Tensor, keys: Tensor, scale: float = 1.0) -> Tensor:
    """Sets `out` to ``scale * x @ keys``, each head of `x` with its key head."""
    _stack(out, keys).baddbmm_(_stack(x, keys), keys.flatten(0, 1), beta=0, alpha=scale)
    return out


def _sum_over_queries(out: Tensor, x: Tensor, y: Tensor, scale: float, add: bool) -> None:
    """Sets `out` to ``scale * x.mT @ y``, summed over the query heads of each key head, or adds that."""
    _stack(out, out).baddbmm_(_stack(x, out).mT, _stack(y, out), beta=add, alpha=scale)


class _Rectangle(NamedTuple):
    batch: slice
    rows: slice
    columns: slice
    masked: bool


def _cover(tiles: Tiles) -> list[_Rectangle]:
    """Rectangles that hold each non-empty tile once. Either all tiles of one are FULL, or none."""
    kinds = tiles.kinds.numpy()
    kinds = np.where(kinds == Kind.CAUSAL, np.uint8(Kind.PARTIAL), kinds)

    def band(batch: slice, kinds: np.ndarray, top: int) -> Iterator[_Rectangle]:
        """Takes the columns that are of one kind throughout, and leaves the rest to each half."""
        even = (kinds == kinds[0]).all(0)
        shared = np.where(even, kinds[0], Kind.EMPTY)
        rows = slice(tiles.q_borders[top], tiles.q_borders[top + len(kinds)])
        changes = np.flatnonzero(np.diff(shared, prepend=Kind.EMPTY, append=Kind.EMPTY)).tolist()
        for start, stop in itertools.pairwise(changes):
            if shared[start] != Kind.EMPTY:
                for run in _chunks(start, stop, WIDTH):
                    columns = slice(tiles.kv_borders[run.start], tiles.kv_borders[run.stop])
                    yield _Rectangle(batch, rows, columns, bool(shared[start] != Kind.FULL))
        if not even.all():
            rest, half = np.where(even, Kind.EMPTY, kinds), len(kinds) // 2
            yield from band(batch, rest[:half], top)
            yield from band(batch, rest[half:], top + half)

    return [
        rectangle
        for b, sample in enumerate(kinds)
        for top in range(0, len(sample), HEIGHT)
        for rectangle in band(slice(b, b + 1) if len(kinds) > 1 else ALL, sample[top : top + HEIGHT], top)
    ]


def _chunks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _length(span: slice) -> int:
    return span.stop - span.start


class _Rule(NamedTuple):
    """All that a softmax step's code depends on, besides the types of its tensors."""

    mask: Expr
    score: Expr
    wanted: tuple[Expr, ...]  # the loads to differentiate


class _Call:
    """What one call's rectangles share: the division of the work, the buffers and the step's inputs."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, wanted: tuple[Expr, ...]
    ) -> None:
        if _cover not in tiles.derived:
            tiles.derived[_cover] = _cover(tiles)
        self.cover: list[_Rectangle] = tiles.derived[_cover]
        self.batch_size, self.heads = q.shape[:2]
        self.group_size, self.width = self.heads // k.shape[1], max(q.shape[3], v.shape[3])
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.budget = CPU_SCORES if q.is_cpu else DEVICE_SCORES
        scores = sum(math.prod(map(_length, area[:3])) for area in self.rectangles()) * self.heads
        self.fused = q.is_cpu and scores >= FUSE_FROM
        self.buffers: dict[str, Tensor] = {}
        self.indices = {n: x.contiguous() for n, x in scoring.on(tiles, q, ALL, ALL, ALL).variables.items()}
        self.rules = [_bind(scoring, mask, wanted, q.device) for mask in (expr.TRUE, scoring.mask)]

    def _heads_at_once(self, area: _Rectangle) -> int:
        rows, columns = (max(_length(span), self.width) for span in (area.rows, area.columns))
        return max(1, self.budget // (rows * columns))

    def rectangles(self) -> Iterator[_Rectangle]:
        """The cover, with several samples to a rectangle only where all their heads fit at once."""
        for area in self.cover:
            start, stop, _ = area.batch.indices(self.batch_size)
            for batch in _chunks(start, stop, max(1, self._heads_at_once(area) // self.heads)):
                yield area._replace(batch=batch)

    def head_chunks(self, area: _Rectangle) -> Iterator[tuple[slice, slice]]:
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
        size = math.prod(shape)
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.buffers[name] = x.new_empty(size)
        return _matmul(self.buffers[name][:size].view(shape), x, keys.mT, scale)

    def run(self, step: Step, area: _Rectangle, heads: slice, **tensors: Tensor) -> Sequence[Tensor]:
        rule, constants, variables = self.rules[area.masked]
        spans = {"b": area.batch, "h": heads, "r": area.rows, "c": area.columns, "_": ALL}
        tensors |= constants
        tensors |= {
            name: self.indices[name][tuple(map(spans.__getitem__, _AXES[name]))] for name in variables
        }
        return run_fused(step, rule, tensors, _AXES) if self.fused else step(rule, tensors)


def _bind(
    scoring: Scoring, mask: Expr, wanted: tuple[Expr, ...], device: torch.device
) -> tuple[_Rule, dict[str, Tensor], list[str]]:
    """A step's rule, the tensors that it reads whole, and the index variables that it needs.

    Run-time numbers become tensors, so that no value of theirs is compiled in.
    """
    tensors, variables = {}, mask.variables | scoring.score.variables
    for node in expr.walk(mask, scoring.score):
        if node.op == "load":
            tensors[f"t{node.value}"] = scoring.operands[node.value].detach()
        elif node.op == "scalar":
            tensors[repr(node)] = torch.tensor(scoring.scalars[node.value], device=device)
    if scoring.dropout:
        assert scoring.seed is not None
        gain = 1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0
        tensors |= {"seed": scoring.seed, "dropout": torch.tensor(scoring.dropout, dtype=torch.float32)}
        tensors["gain"] = torch.tensor(gain, dtype=torch.float64)
        variables |= {"b", "h", "q", "kv"}

    def lift(root: Expr) -> Expr:
        return expr.rewrite(root, lambda node, _: expr.var(repr(node)) if node.op == "scalar" else None)

    rule = _Rule(lift(mask), lift(scoring.score), tuple(map(lift, wanted)))
    return rule, tensors, sorted(variables - {"score"})


def _logits(rule: _Rule, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Values]:
    scores = tensors["score"]
    count = max((node.value + 1 for node in expr.loads(rule.mask, rule.score)), default=0)
    values = Values(tensors, [tensors.get(f"t{i}", scores) for i in range(count)])
    logits = values(rule.score).to(scores.dtype).expand_as(scores)
    return logits if rule.mask is expr.TRUE else logits.where(values(rule.mask), -math.inf), values


def _dropout(tensors: Mapping[str, Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    if "seed" not in tensors:
        return inputs
    draws = noise.uniform(tensors["seed"], [tensors[name] for name in ("b", "h", "q", "kv")])
    gains = torch.where(draws >= tensors["dropout"], tensors["gain"].to(inputs[0].dtype), 0)
    return [x * gains for x in inputs]


def _softmax(rule: _Rule, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """Turns `score` into weights, in place. Returns what to divide each row by, and lse."""
    logits, _ = _logits(rule, tensors)
    peak = logits.amax(3, keepdim=True).clamp_min(torch.finfo(logits.dtype).min)
    weights = (logits - peak).exp()
    total = weights.sum(3, keepdim=True)
    tensors["score"].copy_(*_dropout(tensors, weights))
    return total.clamp_min(1), peak + total.log()  # the peak's own weight is 1, if the row sees a key


def _softmax_backward(rule: _Rule, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """Turns `score` into weights, and `grads` from the weights' gradient into the scores', in place.

    Returns, for each wanted load in turn, flat indices into its operand and the terms to add there.
    """
    logits, values = _logits(rule, tensors)
    weights = (logits - tensors["lse"]).exp()
    kept, grad_weights = _dropout(tensors, weights, tensors["grads"])
    grad_logits = weights * (grad_weights - tensors["delta"])

    def gradient(leaf: Expr) -> Tensor:
        slope = expr.derivative(rule.score, leaf)
        if slope is expr.const(1, slope.dtype):
            return grad_logits
        # A slope need not be finite where the logit is -inf.
        return torch.where(weights == 0, 0, grad_logits * values(slope).to(weights.dtype))

    terms = []
    for node in rule.wanted:
        index = torch.zeros((), dtype=torch.int64, device=weights.device)
        for part, size in zip(values.indices(node), values.operands[node.value].shape):
            index = index * size + part
        varies = "".join(_AXES[name] for name in node.variables)
        constant = [dim for dim, axis in enumerate("bhrc") if axis not in varies]
        term = gradient(node)
        terms += [index, term.sum(constant) if constant else term]
    tensors["grads"].copy_(gradient(expr.var("score", weights.dtype)))
    tensors["score"].copy_(kept)
    return terms
