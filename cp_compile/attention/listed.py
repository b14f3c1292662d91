"""Attention over a list of keys for each query, as a top-k indexer chooses them.

A rank keeps its queries. Any key may be listed, so all of them visit it, a few heads at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.attention.plan import Call
from cp_compile.comm import collectives
from cp_compile.ir import expr
from cp_compile.ir.layout import Shard
from cp_compile.kernels.accumulator import statistics_dtype, tokens_major
from cp_compile.kernels.interface import Upstream
from cp_compile.kernels.listed import KeyLists
from cp_compile.kernels.wire import Field

#: Of the keys and values that a rank holds in full at once, unless one head has more.
VISITING_BYTES = 256 << 20
_TOKENS = 2


class _Head(NamedTuple):
    """One query head of one row, in the precision of the statistics."""

    place: tuple[int, int]
    lists: KeyLists
    q: Tensor
    k: Tensor
    v: Tensor
    #: Where its keys are among those that visit.
    visitor: tuple[int, int]


class ListedAttention:
    """One call on one rank. The last operand is the lists, ``(batch or 1, groups of heads, queries, listed)``."""

    def __init__(self, call: Call, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor]) -> None:
        assert call.spec.listed is not None
        self._call, self._score, self._operands = call, call.spec.listed, operands
        self._q, self._k, self._v, self._dtype = q, k, v, statistics_dtype(q.dtype)
        self._index = operands[-1].expand(len(q), -1, -1, -1)
        self._keys = Shard(_TOKENS, call.kv_layout) if call.kv_layout else None
        everyone = torch.arange(q.shape[2], device=q.device)
        self._positions = Shard(0, call.q_layout).positions(call.group.rank, q.device) if call.q_layout else everyone

    def forward(self) -> tuple[Tensor, Tensor]:
        out = tokens_major(self._q.shape, Field.of(self._v), self._q.device)
        lse = self._q.new_empty(self._q.shape[:3], dtype=self._dtype)
        for heads, k, v in self._visitors():
            for head in self._heads(heads, k, v):
                weights, lse[head.place] = _softmax(self._scores(head)(self._score), head.lists)
                out[head.place] = head.lists.sum_by_query(weights, head.v)
        return out, lse

    def backward(self, upstream: Upstream) -> list[Tensor]:
        """`upstream` may cover further keys. The gradients of keys that are not sharded are this rank's share."""
        dq, dk, dv = (tokens_major(x.shape, Field.of(x), x.device) for x in (self._q, self._k, self._v))
        slope = expr.derivative(self._score, expr.var("score", self._dtype))
        for heads, k, v in self._visitors():
            of_k, of_v = (x.new_zeros(x.shape, dtype=self._dtype) for x in (k, v))
            for head in self._heads(heads, k, v):
                lists, evaluate, place = head.lists, self._scores(head), head.place
                grad = upstream.grad_out[place].to(self._dtype).contiguous()
                weights, lse = _softmax(evaluate(self._score), lists)
                weights *= torch.where(lse == upstream.lse[place], 1, (lse - upstream.lse[place]).exp())[:, None]
                mean = (grad * upstream.out[place]).sum(1) - (
                    0 if upstream.grad_lse is None else upstream.grad_lse[place]
                )
                of_scores = lists.products(grad, head.v).sub_(mean[:, None]).mul_(weights)
                of_scores *= evaluate(slope) * self._call.spec.scale
                dq[place] = lists.sum_by_query(of_scores, head.k)
                of_k[head.visitor] += lists.sum_by_key(of_scores, head.q)
                of_v[head.visitor] += lists.sum_by_key(weights, grad)
            dk[:, heads], dv[:, heads] = map(self._to_owners, (of_k, of_v))
        return [dq, dk, dv]

    def _visitors(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        call, k, v = self._call, self._k, self._v
        head_bytes = len(k) * call.kv_length * (k.shape[3] + v.shape[3]) * k.element_size()
        step = max(VISITING_BYTES // head_bytes, 1)
        for heads in (slice(first, min(first + step, k.shape[1])) for first in range(0, k.shape[1], step)):
            both = torch.cat([k[:, heads], v[:, heads]], 3)
            both = collectives.gather(call.group, both, self._keys) if self._keys else both
            yield heads, both[..., : k.shape[3]], both[..., k.shape[3] :]

    def _heads(self, heads: slice, k: Tensor, v: Tensor) -> Iterator[_Head]:
        total = self._q.shape[1]
        per_key, per_list = total // self._k.shape[1], total // self._index.shape[1]
        lists = functools.lru_cache(1)(lambda row, group: KeyLists(self._index[row, group], self._call.kv_length))
        for row, visitor in itertools.product(range(len(k)), range(k.shape[1])):
            tables = [x[row, visitor].to(self._dtype).contiguous() for x in (k, v)]
            for head in range((heads.start + visitor) * per_key, (heads.start + visitor + 1) * per_key):
                q = self._q[row, head].to(self._dtype).contiguous()
                yield _Head((row, head), lists(row, head // per_list), q, tables[0], tables[1], (row, visitor))

    def _scores(self, head: _Head) -> Callable[[expr.Expr], Tensor]:
        """Evaluates a function of the score at each listed key."""
        row, number = (self._positions.new_full((), x) for x in head.place)
        scores = head.lists.products(head.q, head.k).mul_(self._call.spec.scale)
        variables = {"b": row, "h": number, "q": self._positions[:, None], "kv": head.lists.index, "score": scores}
        return expr.Values(variables, self._operands, self._call.scalars)

    def _to_owners(self, grad: Tensor) -> Tensor:
        return collectives.reduce_scatter(self._call.group, grad, self._keys) if self._keys else grad


def _softmax(scores: Tensor, lists: KeyLists) -> tuple[Tensor, Tensor]:
    """The weights and the lse. A query that sees no key has weights of zero."""
    scores = scores.masked_fill(lists.is_unused, -math.inf)
    peak = scores.amax(1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
    weights = scores.sub_(peak).exp_()
    total = weights.sum(1, keepdim=True)
    return weights.div_(total.clamp_min(1)), (peak + total.log())[:, 0]


def merge(first: Sequence[Tensor], second: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Two pairs of out and lse, over different keys. It writes over the first."""
    lse = torch.logaddexp(first[1], second[1])
    shares = [(part - lse.nan_to_num(math.nan, math.inf, 0.0)).exp()[..., None] for _, part in (first, second)]
    return first[0].copy_(first[0] * shares[0] + second[0] * shares[1]), lse
