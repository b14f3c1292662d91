"""Spreads sequence axes from the ops that name one to every op that can follow. It knows ops only by their rules."""

import math
import operator

from torch.fx import Graph, Node

from cp_compile.comm.group import Group
from cp_compile.compat.aot import tangents
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import SUM, Partial
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import downstream, size_in_bytes, tensor_operands, value
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding, producer_of
from cp_compile.passes.sharding.rule import Choose, Offer, Rule, answer
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.trading import Trades, find_trades


def propagate(graph: Graph, job: Job) -> None:
    job.sharding = sharding_of(graph, job.group)


def sharding_of(graph: Graph, group: Group) -> Sharding:
    """Each trade lets the sequence reach further, where it may need another."""
    trades: Trades = {}
    sharding = _propagated(graph, group, trades)
    while found := find_trades(graph, sharding):
        trades |= found
        sharding = _propagated(graph, group, trades)
    return sharding


def _propagated(graph: Graph, group: Group, trades: Trades) -> Sharding:
    """Unordered shards stay if all that reads them can do with them. Otherwise the graph does without."""
    sharding = Sharding(group, allows_unordered=True)
    _Propagation(graph, sharding, trades).run()
    if any(_needs_reordering(node, sharding) for node in graph.nodes if rule_for(node).reads_values):
        sharding = Sharding(group)
        _Propagation(graph, sharding, trades).run()
    return sharding


def _needs_reordering(node: Node, sharding: Sharding) -> bool:
    for x, wanted in sharding.operand_placements(node):
        held = sharding.placement(x)
        is_unordered = any(isinstance(each, Shard) and not each.is_ordered for each in (held, wanted))
        if is_unordered and held != wanted and (sharding.is_anchored(x) or isinstance(held, Partial)):
            return True
    return False


class _Propagation:
    def __init__(self, graph: Graph, sharding: Sharding, trades: Trades) -> None:
        self.sharding = sharding
        calls = [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
        self._rules = {node: rule_for(node) for node in calls}
        for node, strategy in trades.items():
            self._adopt(node, strategy)
            self._rules[node] = Rule(is_costly=self._rules[node].is_costly)  # so that nothing changes it
        sharding.traded.update(trades)
        #: The choices that have yet to be made.
        self._seeds = {node: rule.seed for node, rule in self._rules.items() if rule.seed}
        self._revisions: dict[Node, Choose] = {}
        #: At first a costly op follows only an operand among these, so that it lands on the forward pass's axis.
        self._gradients = downstream(graph, tangents(graph))

    def run(self) -> None:
        self._settle()
        self._gradients = set()
        self._settle()
        self._revisions = {node: rule.revise for node, rule in self._rules.items() if rule.revise}
        self._settle()
        for node in self._rules:
            self._delay_sum(node)

    def _settle(self) -> None:
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            for node in self._rules:
                self._spread_down(node)
            for node in reversed(self._rules):
                self._spread_up(node)

    def _spread_down(self, node: Node) -> None:
        sharding = self.sharding
        if node in self._revisions and self._adopt(node, self._revisions[node](node, sharding)):
            del self._revisions[node]
        if node in self._seeds:
            self._adopt(node, self._seeds.pop(node)(node, sharding))
        if node not in sharding.strategies:
            self._adopt(node, self._cheapest(node))
        is_unrepeatable = self._rules[node].is_costly or node.is_impure()
        if node in sharding.strategies and (is_unrepeatable or any(map(sharding.is_anchored, tensor_operands(node)))):
            sharding.anchored.add(node)

    def _spread_up(self, node: Node) -> None:
        if node in self.sharding.traded:
            return
        for operand, wanted in self.sharding.operand_placements(node):
            producer, number = producer_of(operand)
            if isinstance(wanted, Shard):
                self.sharding.wanted.setdefault(producer, wanted)
                if producer in self._rules and producer not in self.sharding.strategies:
                    self._adopt(producer, self._ask(producer, Offer(wanted, number, is_result=True)))

    def _cheapest(self, node: Node) -> OpStrategy | None:
        """Follow the sharded operand that leaves the fewest bytes to move.

        Integer work that is not anchored, such as labels and positions, is cheaper replicated than reduced.
        """
        sharding, operands = self.sharding, tensor_operands(node)
        gradients = self._gradients.intersection(operands) if self._rules[node].is_costly else ()
        if gradients and not any(isinstance(sharding.placement(x), Shard) for x in gradients):
            return None
        best, least = None, math.inf
        slots = sorted(range(len(operands)), key=lambda slot: sharding.is_traded(operands[slot]))
        for offer in (Offer(shard, slot) for slot in slots for shard in sharding.shards_for_readers(operands[slot])):
            operand = operands[offer.slot]
            if best and best.operands[offer.slot] == offer.shard:
                continue
            is_integer = not (value(operand).is_floating_point() or value(operand).is_complex())
            if is_integer and not sharding.is_anchored(operand):
                continue
            if strategy := self._ask(node, offer):
                moved = [x for x, wanted in zip(operands, strategy.operands) if sharding.placement(x) != wanted]
                cost = sum(size_in_bytes(x) for x in moved if sharding.is_anchored(x))
                if cost < least:
                    best, least = strategy, cost
        return best

    def _ask(self, node: Node, offer: Offer) -> OpStrategy | None:
        strategy = answer(self._rules[node], node, offer, self.sharding)
        if strategy is None or offer.shard.is_ordered:
            return strategy
        ignores_positions = not strategy.communicates and all(x == offer.shard.at(x.dim) for x in strategy.shards)
        return strategy if ignores_positions else None

    def _adopt(self, node: Node, strategy: OpStrategy | None) -> bool:
        if strategy:
            self.sharding.strategies[node], self._has_changed = strategy, True
            self.sharding.layouts.update((shard.layout, None) for shard in strategy.shards)
        return strategy is not None

    def _delay_sum(self, node: Node) -> None:
        """Carry a partial sum through a linear op that is its only reader, so that sums merge."""
        operands = tensor_operands(node)
        placements = list(map(self.sharding.placement, operands))
        terms = [x for x, placement in zip(operands, placements) if placement or value(x).ndim]
        if node in self.sharding.strategies or not terms or len(terms) != self._rules[node].summands:
            return
        are_partial = all(self.sharding.placement(x) == SUM and len(x.users) == 1 for x in terms)
        if are_partial and all(value(x).is_floating_point() for x in (node, *terms)):
            self.sharding.strategies[node] = OpStrategy(placements, [SUM])
