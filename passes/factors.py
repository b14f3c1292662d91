"""What a sharding rule is, and the einsum-like notation in which most rules are written."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.collectives import Group
from cp_compile.layout import MIN_TOKENS_PER_RANK, Layout, Shard, Size, formula
from cp_compile.passes.nodes import arguments, same, value
from cp_compile.passes.shard_builder import ShardBuilder, Sorted


class Partial(NamedTuple):
    """The value is the sum, product, maximum or minimum of what the ranks hold."""

    op: str


#: None means that every rank holds the whole value.
Placement = Shard | Partial | None
SUM = Partial("sum")


@dataclass(frozen=True)
class Split:
    """One way to run a node on every rank."""

    operands: Sequence[Placement]
    results: Sequence[Placement]
    #: Builds the local node from the local operands. By default it is the same op at local sizes.
    #: It must read every operand on every rank, or else some ranks would drop the collectives before it.
    emit: Callable[[ShardBuilder, list[Node]], Any] | None = None
    communicates: bool = False


class RuleError(ValueError):
    """A user's rule does not fit its op. Any other error in a rule only means that it does not apply."""


class Offer(NamedTuple):
    """The question put to a rule: can the node run with this operand, or this result, so sharded?"""

    shard: Shard
    slot: int
    is_result: bool = False


@dataclass
class Axes:
    """What rules may know beyond their node."""

    group: Group
    #: Layouts that the graph has used. A piece put back into a longer sequence gets its old place.
    layouts: dict[Layout, None] = field(default_factory=dict)
    #: Whether tokens that the program sorts may stay on their ranks.
    sorts_locally: bool = False

    def is_long(self, length: Size) -> bool:
        return guard_or_false(length >= MIN_TOKENS_PER_RANK * self.group.size)

    def zigzag(self, length: Size) -> Layout:
        return Layout.zigzag(length, self.group.size)

    def spread(self, length: Size) -> Layout | None:
        """A layout of coarse units, such as rows of an image, if there is one for each rank."""
        is_enough = length >= self.group.size if isinstance(formula(length), int) else self.is_long(length)
        return self.zigzag(length) if is_enough else None

    def has_empty_shard(self, layout: Layout) -> bool:
        return len(set(layout.owners)) < self.group.size


Rule = Callable[[Node, Offer, Axes], Split | None]
RULES: dict[Any, Rule] = {}

#: A name for each dimension of a tensor. None marks one that must stay whole.
Labels = Sequence[Hashable | None]


class Factors(NamedTuple):
    """Dimensions with one label are sharded together. A label that no result has is reduced."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduce: Partial | None = None  # None if a reduced label cannot be sharded
    addend: int | None = None  # the slot of an operand that is added to the reduction, once

    def split(self, offer: Offer, axes: Axes) -> Split | None:
        shard = offer.shard
        label = (self.results if offer.is_result else self.operands)[offer.slot][shard.dim]
        if label is None:
            return None

        def place(labels: Labels) -> Placement:
            return shard.at(list(labels).index(label)) if label in labels else None

        operands, results = list(map(place, self.operands)), list(map(place, self.results))
        if all(results):
            return Split(operands, results)
        if self.reduce is None or (self.reduce.op in ("max", "min") and axes.has_empty_shard(shard.layout)):
            return None
        if self.addend is not None:
            operands[self.addend] = self.reduce
        return Split(operands, [self.reduce] * len(results))


def is_same_axis(a: Placement, b: Placement) -> bool:
    """Whether both shard one sequence, so that at most the layout differs."""
    if isinstance(a, Sorted) or isinstance(b, Sorted):
        return a == b
    return isinstance(a, Shard) and isinstance(b, Shard) and a.dim == b.dim and same(a.outer, b.outer)


def results_of(node: Node) -> list[Any]:
    fake = value(node)
    return list(fake) if isinstance(fake, list | tuple) else [fake]


def aligned(x: Node, labels: Labels, shape: Sequence[Size]) -> Labels:
    """The labels of `x` when it is broadcast to `shape`. Only a dimension that is known to be 1 is a broadcast."""
    sizes = value(x).shape
    skipped = len(shape) - len(sizes)
    is_broadcast = [same(own, 1) and not same(size, 1) for own, size in zip(sizes, shape[skipped:])]
    return [None if is_whole else label for label, is_whole in zip(labels[skipped:], is_broadcast)]


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


Labelling = Callable[[Node, dict[str, Any]], Factors | None]


def factors(*ops: Any) -> Callable[[Labelling], Rule]:
    """Make a rule of a function from a node and its named arguments to its factors."""

    def register(labelling: Labelling) -> Rule:
        def split(node: Node, offer: Offer, axes: Axes) -> Split | None:
            found = labelling(node, arguments(node))
            return found and found.split(offer, axes)

        return rule(*ops)(split)

    return register
