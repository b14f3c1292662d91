"""How a linear recurrence is sharded. Like attention, it names its sequence."""

import collections
from typing import Any

from torch.fx import Node

from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import REPLICATED, SUM, Placement
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import arguments, is_tensor, value, view_source, with_operands
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import declare
from cp_compile.recurrence.engine import RUNS
from cp_compile.recurrence.ops import recurrence, recurrence_backward

_TOKENS = 1
_BY_TOKEN = ("q", "k", "v", "g", "beta", "grad_out", "influence")


def _strategy(node: Node, shard: Shard, results: list[Placement], sharding: Sharding) -> OpStrategy:
    named = arguments(node)

    def emit(build: Builder, local: list[Node]) -> Node:
        args = dict(zip(named, with_operands(node, local)[0]))
        return build(node.target, *(args | {"layout": shard.layout.encode(), "group": sharding.group.name}).values())

    operands = [shard if name in _BY_TOKEN else REPLICATED for name, x in named.items() if is_tensor(x)]
    return OpStrategy(operands, results, emit, communicates=True)


def _forward(node: Node, sharding: Sharding) -> OpStrategy | None:
    """The saved transfers and states have one shape on all ranks, and only the backward op reads them."""
    v = arguments(node)["v"]
    length, shard = value(v).shape[_TOKENS], sharding.placement(v)
    if not sharding.is_long(length):
        return None
    fits = isinstance(shard, Shard) and shard.dim == _TOKENS and shard.is_plain and sharding.is_whole(shard)
    if not (isinstance(shard, Shard) and fits and max(collections.Counter(shard.layout.owners).values()) <= RUNS):
        shard = Shard(_TOKENS, sharding.zigzag(length))
    return _strategy(node, shard, [shard, SUM, shard, *[REPLICATED] * 3], sharding)


def _backward(node: Node, sharding: Sharding) -> OpStrategy | None:
    named = arguments(node)
    forward = sharding.strategies.get(view_source(named["states"]).args[0])
    if forward is None:
        return None
    shard: Any = forward.results[0]
    grads = [shard] * (4 + is_tensor(named["beta"])) + [SUM] * is_tensor(named["initial"])
    return _strategy(node, shard, [*grads, REPLICATED], sharding)


declare(recurrence, seed=_forward, is_costly=True)
declare(recurrence_backward, seed=_backward, is_costly=True)
