"""Tokens that a program sorts, as by expert, and that stay on their ranks: a placement, and the look-ups that give it.

``x[order // k]``, for the `order` of a sort, takes each token k times. So each rank can take its own.
"""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import REPLICATED, is_ordered_shard
from cp_compile.ir.sizes import same
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import arguments, aten, packet, value
from cp_compile.passes.sharding.builder import ShardBuilder, Unordered
from cp_compile.passes.sharding.decisions import OpStrategy


@dataclass(frozen=True, eq=False)
class Sorted(Unordered):
    """A sharded dimension after sorting by `order`. Each rank holds its own entries, in sorted order."""

    order: Node = None

    def build_positions(self, build: ShardBuilder) -> Node:
        return build.item(self._sort(build), 0)

    def local_order(self, build: ShardBuilder) -> Node:
        """The permutation that sorts this rank's entries."""
        return build.item(self._sort(build), 1)

    @property
    def unsorted(self) -> Shard:
        """The same entries of a vector, ahead of the sort."""
        return Shard(0, self.layout, self.outer)

    def destinations(self, build: Builder, order: Node) -> Node:
        """Where the sort puts each entry."""
        fake = value(order)
        count = build.iota(fake.shape[0], fake.device)
        return build(aten.index_put.default, build.full(fake.shape, 0, fake), [order], count)

    def _sort(self, build: ShardBuilder) -> Node:
        if self.at(0) not in build.shared:
            mine = build.take(self.destinations(build, self.order), self.unsorted)
            build.shared[self.at(0)] = build(aten.sort.default, mine)
        return build.shared[self.at(0)]

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self.order


def sort_order(index: Node) -> tuple[Node | None, int]:
    """``(order, k)`` if `index` is ``order // k`` for the order of a sorted vector."""
    copies = 1
    if packet(index) is aten.floor_divide or (packet(index) is aten.div and index.kwargs.get("rounding_mode")):
        index, copies = index.args
    is_order = index.target is operator.getitem and index.args[1] == 1 and packet(index.args[0]) is aten.sort
    return (index, copies) if is_order and value(index).ndim == 1 and isinstance(copies, int) else (None, 1)


def within_rank(node: Node, table: Shard | None, values: Shard | None, wanted: Shard | None) -> OpStrategy | None:
    """The strategy of a look-up by a sort's order, or of an assignment to one. See `Lookup.strategy`."""
    named = arguments(node)
    *skipped, index = named["indices"]
    dim, is_read, fake = len(skipped), "values" not in named, value(named["self"])
    order, copies = sort_order(index) if index and not any(skipped) else (None, 1)
    if order is None or not same(value(index).shape[0], fake.shape[dim] * copies):
        return None
    if not is_read and isinstance(values, Sorted):
        table = Shard(dim, values.layout, values.outer) if copies == 1 else table or wanted
    if not is_ordered_shard(table) or table.dim != dim:
        return None
    rows = Sorted(dim, table.layout.scaled(copies), table.outer, order)

    def emit(build: ShardBuilder, operands: list[Node]) -> Node:
        indices = [*skipped, build(aten.div.Tensor_mode, rows.local_order(build), copies, rounding_mode="floor")]
        if is_read:
            return build(aten.index.Tensor, operands[0], indices)
        return build(aten.index_put.default, operands[0], indices, operands[2], named["accumulate"])

    if is_read:
        return OpStrategy([table, REPLICATED], [rows], emit) if wanted in (None, rows) else None
    is_by_row = values == rows and value(named["values"]).ndim == fake.ndim
    return OpStrategy([table, REPLICATED, rows], [table], emit) if is_by_row else None
