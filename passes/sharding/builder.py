"""Builds the nodes that one rank needs to take, place and combine shards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import Size, same
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import aten, value


class Unordered(Shard):
    """A shard whose entries stand at positions that the graph computes."""

    is_ordered = False

    def build_positions(self, build: ShardBuilder) -> Node:
        raise NotImplementedError


class ShardBuilder(Builder):
    def __init__(self, graph: Graph, group: Group) -> None:
        super().__init__(graph)
        self.group = group
        #: Nodes that several readers need, such as a layout's positions.
        self.shared: dict[Hashable, Node] = {}

    def collective(self, op: Any, *args: Any) -> Node:
        """The op's first result. A later pass fills in its token."""
        return self.item(self(op, *args, self.group.name, None), 0)

    def all_reduce(self, x: Node, op: str) -> Node:
        return self.collective(ops.all_reduce, [x], op)

    def take(self, replicated: Node, shard: Shard) -> Node:
        fake, dim = value(replicated), shard.dim
        if isinstance(shard, Unordered):
            return self(aten._unsafe_index.Tensor, replicated, [None] * dim + [self.positions(shard, fake.device)])
        if not shard.is_plain:
            replicated = self.reshape(
                replicated, [*fake.shape[:dim], shard.outer, shard.layout.length, *fake.shape[dim + 1 :]]
            )
        index = [None] * (dim + (not shard.is_plain)) + [self._tokens(shard.layout, fake.device)]
        return self.reshape(
            self(aten._unsafe_index.Tensor, replicated, index), shard.shape(fake.shape, self.group.rank)
        )

    def positions(self, shard: Shard, device: torch.device) -> Node:
        """Where this rank's entries stand along the sharded dimension."""
        if isinstance(shard, Unordered):
            return shard.build_positions(self)
        if shard.is_plain:
            return self._tokens(shard.layout, device)
        return self.take(self.iota(shard.outer * shard.layout.length, device), shard.at(0))

    def _tokens(self, layout: Layout, device: torch.device) -> Node:
        """As arithmetic, which Inductor fuses into its readers."""
        if (layout, device) not in self.shared:
            positions = count = self.iota(layout.size(self.group.rank), device)
            for start, _, offset in layout.stored_runs(self.group.rank):
                run = self(aten.add.Tensor, count, start - offset)
                if not same(offset, 0):
                    run = self(aten.where.self, self(aten.lt.Scalar, count, offset), positions, run)
                positions = run
            self.shared[layout, device] = positions
        return self.shared[layout, device]


class EagerBuilder(ShardBuilder):
    """Runs the ops that a rule would insert, on real tensors."""

    _key = "val"

    def __init__(self, group: Group) -> None:
        self.group, self.shared = group, {}

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def reshape(self, x: Any, shape: Sequence[Size]) -> Any:
        return x.reshape(shape)

    def sizes(self, args: Any) -> Any:
        return args

    def inline(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        return function(*inputs)
