"""Attention of a few queries, which every rank has, over sharded keys. It needs no plan, and one message.

Each rank attends to its own keys. The ranks then share their results, and all merge them alike.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.attention import masking
from cp_compile.attention.ops import fake_forward
from cp_compile.comm import collectives
from cp_compile.comm.group import Group
from cp_compile.ir import expr
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import inverse_order
from cp_compile.ir.spec import Spec
from cp_compile.kernels import few_queries
from cp_compile.kernels.accumulator import tokens_major
from cp_compile.kernels.wire import Field
from cp_compile.ops.library import define, new_token, without_autocast


class Cached(NamedTuple):
    """What a rank holds of a cache."""

    local: Tensor
    layout: Layout


class OpenCaches(dict[int, Callable[[Tensor], Cached]]):
    """For each input of the running graph that is a cache, a function from the call's new tokens to all of it."""

    @contextlib.contextmanager
    def holding(self, caches: Mapping[int, Callable[[Tensor], Cached]]) -> Iterator[None]:
        self.update(caches)
        try:
            yield
        finally:
            self.clear()


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Sequence[Tensor],
    scalars: Sequence[int],
    text: str,
    kv_layout: Sequence[int],
    caches: Sequence[int],
    name: str,
    token: Tensor | None,
) -> tuple[Tensor, ...]:
    group, layout = Group.named(name), Layout.decode(kv_layout)
    if caches:
        (k, layout), (v, _) = _read(group, k, caches[:5]), _read(group, v, caches[5:])
    with without_autocast(q.device):
        mine = _attend(q, k, v, Spec.from_text(text), lambda: _values(q, layout, group.rank, operands, scalars))
        message = collectives.exchange(group, [mine] * group.size, [mine.shape] * group.size)()
        out, lse, level = _merge(message.view(group.size, *mine.shape))
    return tokens_major(q.shape, Field.of(v), q.device).copy_(out), lse, level, new_token(q)


def _read(group: Group, new: Tensor, description: Sequence[int]) -> Cached:
    """A cache is described by its number, and the order of its dimensions in which attention reads it."""
    number, *order = description
    local, layout = group.part(OpenCaches)[number](new.permute(inverse_order(order)))
    return Cached(local.permute(order), layout)


def _values(q: Tensor, layout: Layout, rank: int, operands: Sequence[Tensor], scalars: Sequence[int]) -> expr.Values:
    positions = Shard(0, layout).positions(rank, q.device)
    b, h, row = (torch.arange(size, device=q.device) for size in q.shape[:3])
    variables = {"b": b.view(-1, 1, 1, 1), "h": h.view(1, -1, 1, 1), "q": row.view(1, 1, -1, 1)}
    return expr.Values(variables | {"kv": positions.view(1, 1, 1, -1)}, operands, scalars)


def _attend(q: Tensor, k: Tensor, v: Tensor, spec: Spec, values: Callable[[], expr.Values]) -> Tensor:
    """For each query: its output, a peak, and its total weight relative to that peak."""
    parts = masking.split(spec.score)
    only_masks = parts.score.op == "var" and parts.allowed is parts.visible
    mask = values()(parts.allowed) if only_masks and parts.allowed is not expr.TRUE else None
    if only_masks and (fused := few_queries.fused(q, k, v, mask, spec.scale * parts.factor)):
        out, lse = fused
        return torch.cat([out, lse, torch.ones_like(lse)], -1)

    def score_function(scores: Tensor) -> Tensor:
        known = values()
        return expr.Values({**known.variables, "score": scores}, known.operands, known.scalars)(spec.score)

    return torch.cat(few_queries.by_products(q, k, v, spec.scale, score_function), -1)


def _merge(by_rank: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Out, lse and level. The peak stays apart from the total, which a soft mask's huge score would swallow."""
    outs, peaks, totals = by_rank.split([by_rank.shape[-1] - 2, 1, 1], -1)
    level = peaks.amax(0).nan_to_num(math.nan, math.inf, 0.0)
    weights = (peaks - level).exp() * totals
    total = weights.sum(0)
    out = (outs * weights).sum(0) / total.clamp_min(torch.finfo(total.dtype).tiny)
    return out, total.log().squeeze(-1), level.squeeze(-1)


#: It returns what attention does. With `caches`, which describes the keys' and the values', k and v are the new tokens.
decode = define(
    "decode(Tensor q, Tensor k, Tensor v, Tensor[] operands, SymInt[] scalars, str spec, SymInt[] kv_layout,"
    " int[] caches, str group, Tensor? token) -> (Tensor, Tensor, Tensor, Tensor)",
    _decode,
    fake_forward,
    _decode,
)
