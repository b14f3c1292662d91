"""Finds the gathers that the program's own structure does not call for."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from cp_compile.compat.sizes import hint
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import Placement, can_reshard
from cp_compile.ir.regions import options_at
from cp_compile.passes.nodes import size_in_bytes, source_line, value
from cp_compile.passes.sharding.decisions import Sharding
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.rules.lookups import multiplies

#: Integers of up to this many per token, such as the experts chosen, are bookkeeping and not activations.
_BOOKKEEPING = 64


class Fallback(NamedTuple):
    """An op that runs replicated, on a gathered activation."""

    op: str
    source: str
    shape: tuple[int, ...]
    bytes: int
    #: Set by the decorator around the op, if it says.
    strict: bool | None


def find_fallbacks(graph: Graph, sharding: Sharding) -> list[Fallback]:
    found = []
    for node, x in gathers(graph, sharding):
        shape, strict = tuple(map(hint, value(x).shape)), options_at(node).get("strict")
        found.append(Fallback(str(node.target), source_line(node), shape, size_in_bytes(x), strict))
    return found


def gathers(graph: Graph, sharding: Sharding) -> Iterator[tuple[Node, Node]]:
    """Each op that needs a gather, with the activation that is gathered."""
    excused = {graph.output_node()}  # with the ops that only rearrange a value on its way there
    for node in reversed(graph.nodes):
        rule = rule_for(node)
        if rule.exposes_operand or not rule.reads_values or (rule.only_moves and excused.issuperset(node.users)):
            excused.add(node)
    return ((node, x) for node in graph.nodes if node not in excused for x in _gathered_for(node, sharding))


def _gathered_for(node: Node, sharding: Sharding) -> list[Node]:
    """A product of two sequences has to see all of one, and its work is still divided."""
    if node in sharding.strategies and rule_for(node).is_costly:
        return []
    if isinstance(sharding.placement(node), Shard) and multiplies(node):
        return []
    operands = sharding.operand_placements(node)
    gathered = (x for x, wanted in operands if sharding.is_anchored(x) and not _stays_divided(x, wanted, sharding))
    return [x for x in dict.fromkeys(gathered) if _is_activation(x, sharding)]


def _stays_divided(node: Node, wanted: Placement, sharding: Sharding) -> bool:
    held = sharding.placement(node)
    if not (isinstance(held, Shard) and isinstance(wanted, Shard) and can_reshard(held, wanted)):
        return False
    return (
        held.dim == wanted.dim or sharding.has_empty_shard(held.layout) or not sharding.has_empty_shard(wanted.layout)
    )


def _is_activation(node: Node, sharding: Sharding) -> bool:
    shard, fake = sharding.placement(node), value(node)
    assert isinstance(shard, Shard)
    is_integer = not (fake.is_floating_point() or fake.is_complex())
    if is_integer and hint(fake.numel()) <= _BOOKKEEPING * hint(fake.shape[shard.dim]):
        return False
    return bool(sharding.sequences_in(fake)) if sharding.is_traded(node) else sharding.is_long(shard.layout.length)
