"""Spreads the sequence axes from attention and from the graph's edge to every op with a rule."""

from __future__ import annotations

import logging
import operator
from typing import NamedTuple

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.collectives import Group
from cp_compile.layout import Shard
from cp_compile.passes import convolution_rules, cut_rules, reduction_rules  # noqa: F401  (they fill the table)
from cp_compile.passes.attention_rule import AttentionSharding
from cp_compile.passes.factors import SUM, Axes, Offer, Partial, Placement, RuleError, Split, is_same_axis
from cp_compile.passes.lookup_rules import Lookup
from cp_compile.passes.masks import forward_of
from cp_compile.passes.nodes import (
    SIZE_QUERIES,
    aten,
    downstream,
    nominal,
    packet,
    prims,
    source_line,
    tangents,
    tensor_operands,
    value,
    values,
)
from cp_compile.passes.rules import RESHAPES, rule_for
from cp_compile.passes.shard_builder import Sorted
from cp_compile.regions import options_at
from cp_compile.torch_internals import hint

log = logging.getLogger("cp_compile.passes")

#: Ops that commute with a sum over the ranks.
_LINEAR = (*RESHAPES, aten.permute, aten.alias, aten.clone, aten.neg, aten.add, prims.convert_element_type)
_COSTLY = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten._grouped_mm, aten.convolution, aten.convolution_backward)
_MOVES = (*RESHAPES, aten.permute, aten.alias, aten.clone, aten.slice, prims.convert_element_type)
#: Integers of up to this many per token, such as the experts chosen, are bookkeeping and not activations.
_BOOKKEEPING = 64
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
    return nominal(value(node).numel()) * value(node).element_size()


class Sharding:
    """How each node runs. A node with no split runs whole on every rank.

    A sharded value is *anchored* if it comes from attention, a matrix product or a sharded input.
    Any other one is cheap, so it can be had whole, or in another layout, by computing it again.
    """

    def __init__(self, graph: Graph, axes: Axes) -> None:
        self.axes = axes
        self.splits: dict[Node, Split] = {}
        self.anchored: set[Node] = set()
        self._attention: dict[Node, AttentionSharding | None] = {}
        self._calls = calls = [node for node in graph.nodes if node.op == "call_function"]
        self._wanted: dict[Node, Shard] = {}
        self._looked_up: set[Node] = set()
        # At first a backward product follows only its gradient operand, so that it lands on the forward's axis.
        self._gradients = downstream(graph, tangents(graph))
        for gradients_lead, may_look_up in ((True, False), (False, False), (False, True)):
            self._gradients = self._gradients if gradients_lead else set()
            self._is_settled = False
            while not self._is_settled:
                self._is_settled = True
                for node in calls:
                    if may_look_up:
                        self._look_up(node)
                    self._spread_down(node)
                for node in reversed(calls):
                    self._spread_up(node)
        for node in calls:
            self._delay_sum(node)

    @staticmethod
    def of(graph: Graph, group: Group) -> Sharding:
        """Sorted tokens stay on their ranks if all that reads them can do with that. Otherwise they travel."""
        sharding = Sharding(graph, Axes(group, sorts_locally=True))
        return Sharding(graph, Axes(group)) if sharding._needs_sorted_moved(graph) else sharding

    def _needs_sorted_moved(self, graph: Graph) -> bool:
        for node in graph.nodes:
            operands, split = tensor_operands(node), self.splits.get(node)
            if packet(node) in SIZE_QUERIES or packet(node) is aten._assert_tensor_metadata:
                continue
            for x, wanted in zip(operands, split.operands if split else [None] * len(operands)):
                held = self.placement(x)
                is_sorted = isinstance(held, Sorted) or isinstance(wanted, Sorted)
                if is_sorted and held != wanted and (self.is_anchored(x) or isinstance(held, Partial)):
                    return True
        return False

    def placement(self, node: Node) -> Placement:
        producer, number = _producer(node)
        split = self.splits.get(producer)
        return split.results[number] if split else None

    def is_anchored(self, node: Node) -> bool:
        return _producer(node)[0] in self.anchored and isinstance(self.placement(node), Shard)

    def fallbacks(self) -> list[Fallback]:
        """The gathers that the program's own structure does not call for."""
        leaving: set[Node] = set()  # values that are only rearranged on their way out of the graph
        for node in reversed(self._calls):
            is_move = packet(node) in _MOVES and all(x in leaving or x.op == "output" for x in node.users)
            if is_move or packet(node) in _NOT_FALLBACKS:
                leaving.add(node)
        return [
            Fallback(
                str(node.target),
                source_line(node),
                tuple(map(hint, value(x).shape)),
                size_in_bytes(x),
                options_at(node).get("strict"),
            )
            for node in self._calls
            if node not in leaving and node.target is not operator.getitem
            for x in self._gathered_for(node)
        ]

    def _gathered_for(self, node: Node) -> list[Node]:
        """A product of two sequences has to see one of them whole, and its work is still divided."""
        operands, split = tensor_operands(node), self.splits.get(node)
        if split and (packet(node) in _COSTLY or node.target in SEEDS):
            return []
        wanted = split.operands if split else [None] * len(operands)
        gathered = (
            x
            for x, place in zip(operands, wanted)
            if self.is_anchored(x) and not is_same_axis(self.placement(x), place)
        )
        return list(filter(self._is_activation, dict.fromkeys(gathered)))

    def _is_activation(self, node: Node) -> bool:
        shard, fake = self.placement(node), value(node)
        assert isinstance(shard, Shard)
        is_integer = not (fake.is_floating_point() or fake.is_complex())
        if is_integer and hint(fake.numel()) <= _BOOKKEEPING * hint(fake.shape[shard.dim]):
            return False
        return self.axes.is_long(shard.layout.length)

    def _ask(self, node: Node, offer: Offer) -> Split | None:
        rule = rule_for(node)
        try:
            split = rule(node, offer, self.axes) if rule else None
        except RuleError:
            raise
        except Exception:  # such as a slice at a computed index. Rules see global values, so all ranks get here
            log.debug("the rule for %s failed", node.format_node(), exc_info=True)
            return None
        if split and isinstance(offer.shard, Sorted):  # only ops that are blind to position can take it
            shards = (x for x in (*split.operands, *split.results) if isinstance(x, Shard))
            if split.communicates or any(x != offer.shard.at(x.dim) for x in shards):
                return None
        return split

    def _adopt(self, node: Node, split: Split | None) -> None:
        if split:
            self.splits[node], self._is_settled = split, False
            self.axes.layouts.update(
                (x.layout, None) for x in (*split.results, *split.operands) if isinstance(x, Shard)
            )

    def _spread_down(self, node: Node) -> None:
        if node.target is operator.getitem:
            return
        operands = tensor_operands(node)
        if node not in self.splits:
            self._adopt(node, self._seed(node) or self._cheapest(node, operands))
        if node in self.splits and (
            node.target in SEEDS or packet(node) in _COSTLY or node.is_impure() or any(map(self.is_anchored, operands))
        ):
            self.anchored.add(node)

    def _seed(self, node: Node) -> Split | None:
        if node.target in (ops.to_local, ops.from_local):
            # The local side of a marker is an ordinary tensor, which partitioning must leave as it is.
            shard = ops.edge_shard(*values(node.args[1:5]))
            self.axes.layouts[shard.layout] = None
            operand, result = (shard, None) if node.target is ops.to_local else (None, shard)
            return Split([operand], [result], lambda build, xs: xs[0])
        if node.target is ops.sequence_axis:
            dim, held = node.args[1], self.placement(node.args[0])
            length = value(node).shape[dim]
            if not self.axes.is_long(length):
                return Split([None], [None], lambda build, xs: xs[0])
            shard = held if type(held) is Shard else Shard(dim, self.axes.zigzag(length))
            return Split([shard], [shard], lambda build, xs: build(aten.clone.default, xs[0]))
        if node.target is attention_ops.attention and node not in self._attention:
            self._attention[node] = AttentionSharding.choose(node, self.placement, self.axes)
        sharding = self._attention.get(forward_of(node) if node.target is attention_ops.attention_backward else node)
        return sharding.split(node, self.axes) if sharding else None

    def _cheapest(self, node: Node, operands: list[Node]) -> Split | None:
        """Follow the sharded operand that leaves the fewest bytes to move.

        Integer work that is not anchored, such as labels and positions, is cheaper whole than reduced.
        """
        best, least = None, None
        gradients = self._gradients.intersection(operands) if packet(node) in _COSTLY else ()
        if gradients and not any(isinstance(self.placement(x), Shard) for x in gradients):
            return None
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
            if isinstance(wanted, Shard):
                self._wanted.setdefault(producer, wanted)
                if producer not in self.splits:
                    self._adopt(producer, self._ask(producer, Offer(wanted, number, is_result=True)))

    def _look_up(self, node: Node) -> None:
        """Where a look-up runs along an anchored sequence, move the entries it names and gather nothing."""
        if node not in self._looked_up and (lookup := Lookup.of(node, self.axes)):
            table, *_, last = (self.placement(x) if self.is_anchored(x) else None for x in tensor_operands(node))
            held = self.placement(node)
            wanted = held if isinstance(held, Shard) else self._wanted.get(node)
            if split := lookup.split(table, last, wanted):
                self._looked_up.add(node)
                self._adopt(node, split)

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
    return node.args if node.target is operator.getitem else (node, 0)
