"""Builds the nodes that one rank needs to take, place and combine shards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.collectives import Group
from cp_compile.layout import Layout, Shard
from cp_compile.passes.nodes import Builder, aten, same, value


@dataclass(frozen=True, eq=False)
class Sorted(Shard):
    """A sharded dimension after sorting by `order`, with every entry still on its rank.

    Each rank holds its own entries in sorted order, so tokens that are grouped by expert stay where they are.
    """

    order: Node = None

    @property
    def is_plain(self) -> bool:
        return False

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self.order


class ShardBuilder(Builder):
    def __init__(self, graph: Graph, group: Group) -> None:
        super().__init__(graph)
        self.group = group
        self._positions: dict[tuple[Layout, torch.device], Node] = {}
        self._sorts: dict[Shard, Node] = {}

    def collective(self, op: Any, *args: Any) -> Node:
        """The op's first result. A later pass fills in its token."""
        return self.item(self(op, *args, self.group.name, None), 0)

    def all_reduce(self, x: Node, op: str) -> Node:
        return self.collective(ops.all_reduce, [x], op)

    def take(self, whole: Node, shard: Shard) -> Node:
        fake, dim = value(whole), shard.dim
        if isinstance(shard, Sorted):
            return self(aten._unsafe_index.Tensor, whole, [None] * dim + [self.positions(shard, fake.device)])
        if not shard.is_plain:
            whole = self.reshape(whole, [*fake.shape[:dim], shard.outer, shard.layout.length, *fake.shape[dim + 1 :]])
        index = [None] * (dim + (not shard.is_plain)) + [self._tokens(shard.layout, fake.device)]
        return self.reshape(self(aten._unsafe_index.Tensor, whole, index), shard.shape(fake.shape, self.group.rank))

    def positions(self, shard: Shard, device: torch.device) -> Node:
        """Where this rank's entries stand along the sharded dimension."""
        if isinstance(shard, Sorted):
            return self.item(self._sort(shard), 0)
        if shard.is_plain:
            return self._tokens(shard.layout, device)
        return self.take(self.iota(shard.outer * shard.layout.length, device), shard.at(0))

    def local_order(self, shard: Sorted) -> Node:
        """The permutation that sorts this rank's entries."""
        return self.item(self._sort(shard), 1)

    def _sort(self, shard: Sorted) -> Node:
        if shard.at(0) not in self._sorts:
            order = value(shard.order)
            count = self.iota(order.shape[0], order.device)
            destinations = self(aten.index_put.default, self.full(order.shape, 0, order), [shard.order], count)
            mine = self.take(destinations, Shard(0, shard.layout, shard.outer))
            self._sorts[shard.at(0)] = self(aten.sort.default, mine)
        return self._sorts[shard.at(0)]

    def _tokens(self, layout: Layout, device: torch.device) -> Node:
        """As arithmetic, which Inductor fuses into its readers."""
        if (layout, device) not in self._positions:
            positions = count = self.iota(layout.size(self.group.rank), device)
            stored: Any = 0
            for owner, start, stop in layout.runs():
                if owner == self.group.rank:
                    run = self(aten.add.Tensor, count, start - stored)
                    if not same(stored, 0):
                        run = self(aten.where.self, self(aten.lt.Scalar, count, stored), positions, run)
                    positions, stored = run, stored + stop - start
            self._positions[layout, device] = positions
        return self._positions[layout, device]
