"""Asks an op's sharding rule how to run one eager call, and remembers the answer."""

import collections
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.group import Group
from cp_compile.compat.tensors import FakeTensorMode, like_on_fake_device, pytree, real_tensors
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import REPLICATED, Partial, Placement
from cp_compile.passes.nodes import aten, packet, results_of, size_in_bytes, tensor_operands, value, values
from cp_compile.passes.sharding.builder import EagerBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.partition import local_node
from cp_compile.passes.sharding.rule import Offer, answer
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.runtime.activity import Work
from cp_compile.runtime.sharded import ShardedTensor

_MOST_PLANS = 4096


class Plan:
    """A strategy for one op on tensors of given sizes and placements. It holds global values and this rank's."""

    def __init__(self, node: Node, strategy: OpStrategy, held: Sequence[Placement], group: Group, name: int) -> None:
        self.node, self.strategy, self.name, self._group = node, strategy, name, group
        #: A fake tensor for each result, or None.
        self.results = results_of(node)
        self.is_list = isinstance(value(node), list | tuple)
        self.is_view = node.target.is_view
        #: Whether each operand is already held as it is wanted.
        self.are_ready = [placement == wanted for placement, wanted in zip(held, strategy.operands)]
        self.reduces = any(isinstance(x, Partial) for x in strategy.results[: len(self.results)])
        self.work = Work({}, group.size)
        #: The node's own op with its arguments at local sizes, unless the strategy emits others.
        self._call: Any = (
            None if strategy.emit else local_node(_echo, node, strategy, tensor_operands(node), group.rank)
        )
        self._slots = {x: slot for slot, x in enumerate(tensor_operands(node))}

    def run(self, operands: list[Any]) -> Sequence[Any]:
        """This rank's results, from its operands."""
        if self._call:
            args, kwargs = torch.fx.map_arg(self._call, lambda x: operands[self._slots[x]])
            results = self.node.target(*args, **kwargs)
        else:
            results = local_node(EagerBuilder(self._group), self.node, self.strategy, operands, self._group.rank)
        return results if self.is_list else [results]


_echo: Any = lambda op, *args, **kwargs: (args, kwargs)  # noqa: E731


class EagerPlans:
    """Those of one group, the least recently used first."""

    def __init__(self) -> None:
        self._known: collections.OrderedDict[Hashable, Plan | None] = collections.OrderedDict()
        self._fake_mode = FakeTensorMode()

    def find(self, key: Hashable, op: Any, args: Any, kwargs: Any, group: Group) -> Plan | None:
        """`key` must name all that the plan depends on. None if no rule keeps the call sharded."""
        if key in self._known:
            self._known.move_to_end(key)
            return self._known[key]
        if len(self._known) == _MOST_PLANS:
            self._known.popitem(last=False)
        name = fingerprint(re.sub(r"index=\d+", "", repr(key)))
        with real_tensors():
            plan = self._known[key] = self._make(op, args, kwargs, group, name)
        return plan

    def _make(self, op: Any, args: Any, kwargs: Any, group: Group, name: int) -> Plan | None:
        graph, held = Graph(), []

        def placeholder(x: Tensor) -> Node:
            held.append(x._shard() if isinstance(x, ShardedTensor) and x._is_sharded() else REPLICATED)
            node = graph.placeholder("x")
            node.meta["val"] = like_on_fake_device(x, self._fake_mode)
            return node

        node = graph.call_function(op, *pytree.tree_map_only(Tensor, placeholder, (tuple(args), kwargs)))
        if not rule_for(node).follow:
            return None
        try:
            with self._fake_mode:
                node.meta["val"] = op(*values(node.args), **values(node.kwargs))
        except Exception:  # a bad argument, of which the op will tell, or a result whose size depends on data
            return None
        if len(held) == 1 and results_of(node) and results_of(node)[0].device != value(tensor_operands(node)[0]).device:
            return None  # as in ``x.cpu()``, whose caller wants the values
        strategy = _cheapest_strategy(node, held, _sharding(node, held, group))
        return Plan(node, strategy, held, group, name) if strategy else None


def _sharding(node: Node, held: Sequence[Placement], group: Group) -> Sharding:
    """What propagation would know: the layouts that are in use."""
    layouts = [x.flattened().layout for x in held if isinstance(x, Shard)]
    if packet(node) is aten.cat and len(layouts) == len(held):
        layouts.append(Layout.join(layouts))
    return Sharding(group, layouts=dict.fromkeys(layouts))


def _cheapest_strategy(node: Node, held: Sequence[Placement], sharding: Sharding) -> OpStrategy | None:
    def moved_bytes(strategy: OpStrategy) -> int:
        operands = zip(tensor_operands(node), held, strategy.operands)
        return sum(size_in_bytes(x) for x, placement, wanted in operands if placement and placement != wanted)

    offers = (Offer(x, slot) for slot, x in enumerate(held) if isinstance(x, Shard))
    best = None
    for strategy in filter(None, (answer(rule_for(node), node, offer, sharding) for offer in offers)):
        best = min(best or strategy, strategy, key=moved_bytes)
        if not moved_bytes(best):
            break
    return best
