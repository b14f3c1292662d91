"""What propagation has decided so far: a strategy for each node that does not run replicated."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.comm.group import Group
from cp_compile.ir.layout import MIN_TOKENS_PER_RANK, Layout, Shard
from cp_compile.ir.placement import REPLICATED, Placement
from cp_compile.ir.sizes import Size, as_sympy, exact_quotient, nominal
from cp_compile.passes.nodes import tensor_operands, value
from cp_compile.passes.sharding.builder import ShardBuilder


@dataclass(frozen=True)
class OpStrategy:
    """One way to run a node on every rank: a placement for each tensor operand and each result."""

    operands: Sequence[Placement]
    results: Sequence[Placement]
    #: Builds the local node from the local operands. By default it is the same op at local sizes.
    #: It must read every operand on every rank, or else some ranks would drop the collectives before it.
    emit: Callable[[ShardBuilder, list[Node]], Any] | None = None
    communicates: bool = False

    @property
    def shards(self) -> list[Shard]:
        return [x for x in (*self.results, *self.operands) if isinstance(x, Shard)]


def producer_of(node: Node) -> tuple[Node, int]:
    """The op that gives a tensor, and which of its results that is."""
    return node.args if node.target is operator.getitem else (node, 0)


@dataclass
class Sharding:
    """It holds global values only, so it is the same on every rank."""

    group: Group
    #: Whether rules may choose shards that are not `Shard.is_ordered`.
    allows_unordered: bool = False
    strategies: dict[Node, OpStrategy] = field(default_factory=dict)
    #: The ops that are costly, or follow from a costly one or from a sharded input, and run sharded. Any other value
    #: is cheap, so it can be had replicated, or in another layout, by computing it again.
    anchored: set[Node] = field(default_factory=set)
    #: The first shard that a reader has asked of each op.
    wanted: dict[Node, Shard] = field(default_factory=dict)
    #: Layouts that the graph has used. A piece put back into a longer sequence gets its old place.
    layouts: dict[Layout, None] = field(default_factory=dict)
    #: The ops that have traded the sequence for another dimension, or have tried to. See `trading`.
    traded: set[Node] = field(default_factory=set)

    def placement(self, node: Node) -> Placement:
        producer, number = producer_of(node)
        strategy = self.strategies.get(producer)
        return strategy.results[number] if strategy else REPLICATED

    def operand_placements(self, node: Node) -> list[tuple[Node, Placement]]:
        """Each tensor operand, with the placement in which the node reads it."""
        operands, strategy = tensor_operands(node), self.strategies.get(node)
        return list(zip(operands, strategy.operands if strategy else itertools.repeat(REPLICATED)))

    def is_anchored(self, node: Node) -> bool:
        return producer_of(node)[0] in self.anchored and isinstance(self.placement(node), Shard)

    def is_traded(self, node: Node) -> bool:
        return producer_of(node)[0] in self.traded

    def shards_for_readers(self, node: Node) -> list[Shard]:
        """Its own, or for a traded value those that would go back to a sequence, the best first."""
        held, fake = self.placement(node), value(node)
        if not isinstance(held, Shard):
            return []
        if not self.is_traded(node):
            return [held]
        if not self.is_anchored(node):
            return []
        longest = sorted(range(fake.ndim), key=lambda dim: -nominal(fake.shape[dim]))
        others = [Shard(dim, self.zigzag(fake.shape[dim])) for dim in longest if dim != held.dim]
        known = [shard for shard in self.sequences_in(fake) if shard.dim != held.dim]
        return known or [shard for shard in others[:1] if self.is_long(shard.layout.length)]

    def sequences_in(self, fake: Tensor) -> list[Shard]:
        """The ways in which a tensor's sizes fit the graph's sequences. It guides choices that are right either way."""
        layouts = [layout for layout in self.layouts if self.is_whole(Shard(0, layout))]
        fits = [
            Shard(dim, layout, outer)
            for layout in layouts
            for dim, size in enumerate(fake.shape)
            if nominal(size) >= nominal(layout.length) and (outer := exact_quotient(size, layout.length)) is not None
        ]
        return sorted(fits, key=lambda shard: not shard.is_plain)

    def is_whole(self, placement: Placement) -> bool:
        """Whether it shards about a whole sequence. A piece has fewer runs than a zigzag."""
        return isinstance(placement, Shard) and len(placement.layout.owners) >= 2 * self.group.size - 1

    def is_long(self, length: Size) -> bool:
        return guard_or_false(length >= MIN_TOKENS_PER_RANK * self.group.size)

    def zigzag(self, length: Size) -> Layout:
        return Layout.zigzag(length, self.group.size)

    def spread(self, length: Size) -> Layout | None:
        """A layout of coarse units, such as rows of an image, if there is one for each rank.

        A symbolic length needs two for each, since the shape environment specialises a size of 1.
        """
        fewest = self.group.size * (1 if isinstance(as_sympy(length), int) else 2)
        return self.zigzag(length) if guard_or_false(length >= fewest) else None

    def has_empty_shard(self, layout: Layout) -> bool:
        return len(set(layout.owners)) < self.group.size
