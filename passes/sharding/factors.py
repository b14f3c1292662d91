"""The einsum-like notation in which most sharding rules are written."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from cp_compile.ir.placement import REPLICATED, SUM, Partial, Placement
from cp_compile.ir.sizes import Size, same
from cp_compile.passes.nodes import arguments, results_of, tensor_operands, value
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import Follow, Offer, RuleError, rule

#: A name for each dimension of a tensor. None marks one that must not be sharded.
Labels = Sequence[Hashable | None]


class Factors(NamedTuple):
    """Dimensions with one label are sharded together. A result that lacks a label is reduced over it."""

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduce: Partial | None = None  # None if a reduced label cannot be sharded
    addend: int | None = None  # the slot of an operand that is added to the reduction, once

    def strategy(self, offer: Offer, sharding: Sharding) -> OpStrategy | None:
        shard = offer.shard
        label = (self.results if offer.is_result else self.operands)[offer.slot][shard.dim]
        if label is None or any(list(labels).count(label) > 1 for labels in (*self.operands, *self.results)):
            return None

        def place(labels: Labels) -> Placement:
            return shard.at(list(labels).index(label)) if label in labels else REPLICATED

        operands, results = list(map(place, self.operands)), list(map(place, self.results))
        if all(results):
            return OpStrategy(operands, results)
        if self.reduce is None or (self.reduce.op in ("max", "min") and sharding.has_empty_shard(shard.layout)):
            return None
        if self.addend is not None:
            operands[self.addend] = self.reduce
        return OpStrategy(operands, [placement or self.reduce for placement in results])


def dims_of(x: Any) -> list[Any]:
    """Each dimension as its own label."""
    return list(range(value(x).ndim))


def dims_except(x: Any, dims: Iterable[int]) -> list[Any]:
    excluded = {dim % max(value(x).ndim, 1) for dim in dims}
    return [None if dim in excluded else dim for dim in dims_of(x)]


def aligned(x: Node, labels: Labels, shape: Sequence[Size]) -> Labels:
    """The labels of `x` when it is broadcast to `shape`. Only a dimension that is known to be 1 is a broadcast."""
    sizes = value(x).shape
    skipped = len(shape) - len(sizes)
    is_broadcast = [same(own, 1) and not same(size, 1) for own, size in zip(sizes, shape[skipped:])]
    return [None if broadcasts else label for label, broadcasts in zip(labels[skipped:], is_broadcast)]


Labelling = Callable[[Node, dict[str, Any]], Factors | None]


def factors(*ops: Any, **fields: Any) -> Callable[[Labelling], Follow]:
    """Decorates a function from a node and its named arguments to its factors. `fields` are those of `Rule`."""

    def register(labelling: Labelling) -> Follow:
        def follow(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
            found = labelling(node, arguments(node))
            return found and found.strategy(offer, sharding)

        return rule(*ops, **fields)(follow)

    return register


def equation(op: Any, text: str, has_addend: bool = False, **fields: Any) -> None:
    """Declare a rule such as ``"m k, k n -> m n"``, in the notation of `register_rule`.

    If the op `has_addend`, its first operand has no term. It is broadcast to the result, and added to it.
    """
    operand_terms, result_terms = ([term.split() for term in side.split(",")] for side in text.split("->"))

    def labelled(terms: list[list[str]], tensors: list[Any]) -> list[Labels]:
        found = [labels_of(term, x.ndim) for term, x in zip(terms, tensors)]
        if len(terms) != len(tensors) or any(len(labels) != x.ndim for labels, x in zip(found, tensors)):
            shapes = [tuple(x.shape) for x in tensors]
            raise RuleError(f"cp_compile: the rule {text!r} for {op} does not fit tensors of shapes {shapes}.")
        return found

    @factors(op, **fields)
    def labelling(node: Node, named: dict[str, Any]) -> Factors:
        operands = tensor_operands(node)
        addends = [operands.pop(0)] if has_addend else []
        fakes, results = list(map(value, operands)), results_of(node)
        labels = without_broadcasts(
            [*labelled(operand_terms, fakes), *labelled(result_terms, results)], fakes + results
        )
        added = [aligned(x, labels[-1], results[0].shape) for x in addends]
        return Factors([*added, *labels[: len(fakes)]], labels[len(fakes) :], SUM, 0 if has_addend else None)


def labels_of(term: list[str], ndim: int) -> Labels:
    """Of one term of an equation."""
    labels: list[Any] = []
    for word in term:
        if word == "...":  # numbered from the right, as in broadcasting
            labels += reversed(range(ndim - len(term) + 1))
        else:
            labels.append(None if word == "_" else word)
    return labels


def without_broadcasts(labels: list[Labels], tensors: list[Any]) -> list[Labels]:
    """A dimension of size 1 loses a label that a longer one has too."""
    pairs = [list(zip(each, x.shape)) for each, x in zip(labels, tensors)]
    long = {label for each in pairs for label, size in each if not same(size, 1)}
    return [[None if label in long and same(size, 1) else label for label, size in each] for each in pairs]
