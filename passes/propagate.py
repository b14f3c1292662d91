"""Spreads the sequence axes from attention and from the graph's edge to every op with a rule."""

from __future__ import annotations

import operator
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.collectives import Group
from cp_compile.layout import Shard
from cp_compile.passes import cut_rules  # noqa: F401  (fills the table)
from cp_compile.passes.attention_rule import AttentionSharding
from cp_compile.passes.factors import SUM, Axes, Offer, Placement, Split
from cp_compile.passes.masks import forward_of
from cp_compile.passes.nodes import (
    aten,
    is_tensor,
    packet,
    prims,
    source_line,
    tensor_operands,
    value,
    values,
)
from cp_compile.passes.rules import RESHAPES, rule_for
from cp_compile.regions import options_at
from cp_compile.torch_internals import hint

#: Ops that commute with a sum over the ranks.
_LINEAR = (*RESHAPES, aten.permute, aten.alias, aten.clone, aten.neg, aten.add, prims.convert_element_type)


SIZE_QUERIES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)
#: Ops that read no values, or need a whole tensor because the caller does.
_NOT_FALLBACKS = (*SIZE_QUERIES, aten._assert_tensor_metadata, aten.copy_, ops.probe.overloadpacket)


class Fallback(NamedTuple):
    """An op that runs whole on every rank, on a gathered activation."""

    op: str
    source: str
    shape: tuple[int, ...]
    bytes: int
    #: Set by the decorator around the op, if it says.
    strict: bool | None


def size_in_bytes(node: Node) -> int:
    return hint(value(node).numel()) * value(node).element_size()


class Sharding:
    """How each node runs. A node with no split runs whole on every rank.

    A sharded value is *anchored* if it comes from attention or from a sharded input. Any other one
    can also be had whole, or in another layout, with no communication: by computing it again.
    """

    def __init__(self, graph: Graph, group: Group) -> None:
        self.axes = Axes(group)
        self.splits: dict[Node, Split] = {}
        self.anchored: set[Node] = set()
        self._attention: dict[Node, AttentionSharding | None] = {}
        self._calls = calls = [node for node in graph.nodes if node.op == "call_function"]
        settled = -1
        while settled < len(self.splits):
            settled = len(self.splits)
            for node in calls:
                self._spread_down(node)
            for node in reversed(calls):
                self._spread_up(node)
        for node in calls:
            self._delay_sum(node)

    def placement(self, node: Node) -> Placement:
        producer, number = _producer(node)
        split = self.splits.get(producer)
        return split.results[number] if split else None

    def is_anchored(self, node: Node) -> bool:
        return _producer(node)[0] in self.anchored and isinstance(self.placement(node), Shard)

    def fallbacks(self) -> list[Fallback]:
        found = []
        for node in self._calls:
            for operand in (
                node.all_input_nodes if node not in self.splits and packet(node) not in _NOT_FALLBACKS else ()
            ):
                shard = self.placement(operand) if is_tensor(operand) and self.is_anchored(operand) else None
                if isinstance(shard, Shard) and self.axes.is_long(shard.layout.length):
                    shape, strict = tuple(map(hint, value(operand).shape)), options_at(node).get("strict")
                    found.append(
                        Fallback(str(node.target), source_line(node), shape, size_in_bytes(operand), strict)
                    )
        return found

    def _ask(self, node: Node, offer: Offer) -> Split | None:
        rule = rule_for(node)
        try:
            return rule(node, offer, self.axes) if rule else None
        except GuardOnDataDependentSymNode:  # such as a slice that starts at a computed index
            return None

    def _adopt(self, node: Node, split: Split | None) -> None:
        if split:
            self.splits[node] = split
            self.axes.layouts.update((x.layout, None) for x in split.results if isinstance(x, Shard))

    def _spread_down(self, node: Node) -> None:
        if node.target is operator.getitem:
            return
        operands = tensor_operands(node)
        if node not in self.splits:
            self._adopt(node, self._seed(node) or self._cheapest(node, operands))
        if node in self.splits and (node.target in SEEDS or any(map(self.is_anchored, operands))):
            self.anchored.add(node)

    def _seed(self, node: Node) -> Split | None:
        if node.target in (ops.to_local, ops.from_local):
            # The local side of a marker is an ordinary tensor, which partitioning must leave as it is.
            shard = ops.edge_shard(*values(node.args[1:6]))
            self.axes.layouts[shard.layout] = None
            places = ([shard], [None]) if node.target is ops.to_local else ([None], [shard])
            return Split(*places, lambda build, xs: xs[0])
        if node.target is ops.sequence_axis:
            dim, held = node.args[1], self.placement(node.args[0])  # type: ignore[arg-type]
            length = value(node).shape[dim]
            if not self.axes.is_long(length):
                return Split([None], [None], lambda build, xs: xs[0])
            shard = held if isinstance(held, Shard) else Shard(dim, self.axes.zigzag(length))  # type: ignore[arg-type]
            return Split([shard], [shard], lambda build, xs: build(aten.clone.default, xs[0]))
        if node.target is attention_ops.attention and node not in self._attention:
            self._attention[node] = AttentionSharding.choose(node, self.placement, self.axes)
        sharding = self._attention.get(
            forward_of(node) if node.target is attention_ops.attention_backward else node
        )
        return sharding.split(node, self.axes) if sharding else None

    def _cheapest(self, node: Node, operands: list[Node]) -> Split | None:
        """Follow the sharded operand that leaves the fewest bytes to move.

        Integer work that is not anchored, such as labels and positions, is cheaper whole than reduced.
        """
        best, least = None, None
        for slot, operand in enumerate(operands):
            shard = self.placement(operand)
            if not isinstance(shard, Shard) or (best and best.operands[slot] == shard):
                continue
            if self.is_anchored(operand) or value(operand).is_floating_point() or value(operand).is_complex():
                split = self._ask(node, Offer(shard, slot))
                if split:
                    moved = [x for x, wanted in zip(operands, split.operands) if self.placement(x) != wanted]
                    cost = sum(size_in_bytes(x) for x in moved if self.is_anchored(x))
                    if least is None or cost < least:
                        best, least = split, cost
        return best

    def _spread_up(self, node: Node) -> None:
        split = self.splits.get(node)
        for operand, wanted in zip(tensor_operands(node), split.operands) if split else ():
            producer, number = _producer(operand)
            if isinstance(wanted, Shard) and producer not in self.splits:
                self._adopt(producer, self._ask(producer, Offer(wanted, number, is_result=True)))

    def _delay_sum(self, node: Node) -> None:
        """Carry a partial sum through a linear op that is its only reader, so that sums merge."""
        operands = tensor_operands(node)
        if node in self.splits or packet(node) not in _LINEAR or node.target is aten.view.dtype:
            return
        if packet(node) is aten.add and len(operands) != 2:
            return
        if all(self.placement(x) == SUM and len(x.users) == 1 for x in operands) and all(
            value(x).is_floating_point() for x in (node, *operands)
        ):
            self.splits[node] = Split([SUM] * len(operands), [SUM])


SEEDS = (ops.from_local, ops.sequence_axis, attention_ops.attention, attention_ops.attention_backward)


def _producer(node: Node) -> tuple[Node, int]:
    return node.args if node.target is operator.getitem else (node, 0)  # type: ignore[return-value]
