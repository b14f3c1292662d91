"""Finds the ops that treat each token of each row alone, and where their tensors have the rows and the tokens."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from cp_compile.comm.group import Group
from cp_compile.ir.convention import TokenDims
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Placement
from cp_compile.ir.sizes import Size, exact_quotient, same
from cp_compile.passes.nodes import results_of, tensor_operands
from cp_compile.passes.sharding.decisions import Sharding, producer_of
from cp_compile.passes.sharding.rule import Offer, answer
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.tokenwise import ignores_positions


class Axis(NamedTuple):
    """Dimension `dim` is ``outer x axis x inner``."""

    dim: int
    outer: Size = 1
    inner: Size = 1

    def is_like(self, other: Axis | None) -> bool:
        return other is not None and all(map(same, self, other))


class Axes(NamedTuple):
    """Where a tensor has the rows and the tokens. It does not vary along one that it lacks."""

    batch: Axis | None = None
    sequence: Axis | None = None
    #: The sort that has reordered its entries, as by expert. Then it cannot be packed or unpacked, only computed.
    order: Node | None = None
    #: Whether its values are places in the sort's operand, which mean something else once that is packed.
    is_index: bool = False
    #: For a sequence that is padded, as for a convolution: entry i depends on no token after ``i - lead``.
    lead: int | None = None

    @staticmethod
    def at(batch: int, sequence: int) -> Axes:
        return Axes(Axis(batch), Axis(sequence))

    def is_like(self, other: Axes) -> bool:
        are_alike = all(x.is_like(y) if x else y is None for x, y in zip(self[:2], other[:2]))
        return are_alike and self[2:] == other[2:]

    @property
    def has_both(self) -> bool:
        return bool(self.batch and self.sequence)

    @property
    def can_be_packed(self) -> bool:
        return self.has_both and self.order is None and self.lead is None

    @property
    def dims(self) -> TokenDims | None:
        """If each axis is a dimension of its own."""
        if not (self.batch and self.sequence):
            return None
        dims = TokenDims(self.batch.dim, self.sequence.dim)
        return dims if self.is_like(Axes.at(*dims)) else None


class How(enum.Enum):
    SAME_OP = "the op itself runs on the packed operands"
    RESHAPE = "it only changes its last operand's shape"
    ATTENTION = "it runs under the tree's mask"
    GROUPED = "the borders between its groups are counted again"
    UNPACKED = "it reads earlier tokens of its row, so it runs on the rows"
    MARKER = "it goes away"


class TokenStrategy(NamedTuple):
    """The axes of each tensor operand and each result. A result that lacks an operand's axis is reduced over it."""

    operands: Sequence[Axes]
    results: Sequence[Axes]
    how: How = How.SAME_OP

    @property
    def reduces(self) -> bool:
        first = self.results[0]
        return not first.batch or (not first.sequence and any(x.sequence for x in self.operands))


class TokenAxes:
    """The sharding rules know this: an op that can be sharded both ways with no regard to positions is such an op."""

    def __init__(self, rows: Size, length: Size) -> None:
        self.sizes = rows, length
        self.strategies: dict[Node, TokenStrategy] = {}
        # No cut and no mirror image of these is one of them.
        self._layouts = [Layout((0, 1), (1, size)) for size in self.sizes]
        self._sharding = Sharding(Group("", 0, 2), layouts=dict.fromkeys(self._layouts))

    def held(self, x: Node) -> Axes:
        producer, number = producer_of(x)
        strategy = self.strategies.get(producer)
        return strategy.results[number] if strategy and number < len(strategy.results) else Axes()

    def wanted(self, node: Node) -> list[tuple[Node, Axes]]:
        return list(zip(tensor_operands(node), self.strategies[node].operands))

    def spans(self, fake: Tensor, dims: Sequence[int]) -> bool:
        return all(map(same, (fake.shape[dim] for dim in dims), self.sizes))

    def spread(self, graph: Graph, special: Any) -> None:
        """`special` gives the strategy of an op that names the axes, or that the rules would misjudge, or else None."""
        calls = [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
        count = -1
        while count != len(self.strategies):
            count = len(self.strategies)
            for node in calls:
                if node not in self.strategies and (strategy := special(node, self) or self._follow_operands(node)):
                    self.strategies[node] = strategy
            for node in filter(self.strategies.__contains__, reversed(calls)):
                for x, axes in self.wanted(node):
                    producer, number = producer_of(x)
                    if axes.batch and producer not in self.strategies:
                        strategy = self.follow(producer, axes, number, is_result=True)
                        self.strategies |= {producer: strategy} if strategy else {}

    def _follow_operands(self, node: Node) -> TokenStrategy | None:
        held = enumerate(map(self.held, tensor_operands(node)))
        return next(filter(None, (self.follow(node, axes, slot) for slot, axes in held if axes.has_both)), None)

    def follow(self, node: Node, axes: Axes, slot: int, is_result: bool = False) -> TokenStrategy | None:
        if axes.is_index or axes.lead is not None:
            return None
        operands, results = len(tensor_operands(node)), len(results_of(node))
        how, columns = How.SAME_OP, []
        for axis, layout in zip(axes[:2], self._layouts):
            found: list[Any] = [None] * (operands + results)
            if axis:
                offer = Offer(Shard(axis.dim, layout.scaled(axis.inner), axis.outer), slot, is_result)
                strategy = answer(rule_for(node), node, offer, self._sharding)
                if strategy is None or not ignores_positions(node, strategy):
                    return None
                how = How.RESHAPE if strategy.emit else how
                placements = [*strategy.operands, *strategy.results[:results]]
                found = [_axis(placement, layout) for placement in placements]
                if any(isinstance(placement, Shard) and not x for placement, x in zip(placements, found)):
                    return None
            columns.append(found)
        everything = [Axes(a, b, axes.order if a or b else None) for a, b in zip(*columns)]
        if not everything[slot + operands * is_result].is_like(axes):
            return None
        if axes.order and any(x.order and not _stays_merged(x, axes) for x in everything):
            return None
        return TokenStrategy(everything[:operands], everything[operands:], how)


def _axis(placement: Placement, layout: Layout) -> Axis | None:
    if not isinstance(placement, Shard):
        return None
    inner = exact_quotient(placement.layout.length, layout.length)
    is_whole = inner is not None and placement.layout == layout.scaled(inner)
    return Axis(placement.dim, placement.outer, inner) if is_whole else None


def _stays_merged(axes: Axes, like: Axes) -> bool:
    """Sorted entries are no longer rows by tokens, so their dimension must stay as it is."""
    return all(x and y and x._replace(dim=y.dim).is_like(y) for x, y in zip(axes[:2], like[:2]))
