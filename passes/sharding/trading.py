"""Before gathering a sequence, trades it for another dimension.

Ops that mix tokens are often independent across heads, channels or rows. A stretch of them then runs on 1/P of those,
between two all-to-alls. The rules say which dimension will do.
"""

import collections
import operator
from collections.abc import Collection, Iterator

from torch.fx import Graph, Node

from cp_compile.compat.aot import tangents
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Partial, is_ordered_shard
from cp_compile.ir.sizes import as_sympy, nominal
from cp_compile.passes.nodes import (
    arguments,
    aten,
    downstream,
    is_tensor,
    packet,
    results_of,
    size_in_bytes,
    tensor_operands,
    value,
)
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding, producer_of
from cp_compile.passes.sharding.fallbacks import gathers
from cp_compile.passes.sharding.rule import Offer, answer
from cp_compile.passes.sharding.rules import rule_for

_CUTS = (aten.select, aten.slice, aten.split, aten.split_with_sizes)
#: This many pieces cut from one sequence make a loop.
_LOOP = 4
#: A trade that leaves more of its values to be moved has stopped within a loop, and would communicate at each step.
_MOST_LOOSE_ENDS = 6
#: That of a size which changes from call to call, as a share of the best.
_EVENNESS = 0.9

#: The strategy to which each op is pinned. With None it runs replicated.
Trades = dict[Node, OpStrategy | None]


def find_trades(graph: Graph, sharding: Sharding) -> Trades:
    """For the ops that `sharding` leaves with a gather, or with an exchange at each step of a loop."""
    search, loops = _Search(graph, sharding), _loops(graph, sharding)
    stuck = [*gathers(graph, sharding), *search.large_sums()]
    steps = [(cut, x) for x, cuts in loops.items() if search.is_recurrent(cuts) for cut in cuts]
    stretch = search.stretch([*(node for node, _ in stuck), *(cut for cuts in loops.values() for cut in cuts)])
    found: Trades = {}
    hopeless: set[Node] = set()
    for node, operand in sorted([*stuck, *steps]):
        if node in stretch and operand not in hopeless:
            trade = search.best_trade(node, operand, stretch)
            found |= trade
            stretch -= trade.keys()
            hopeless.update([] if trade else [operand])
    return {cut: None for cut, _ in steps} | found  # one gather beats an exchange at each step


def _loops(graph: Graph, sharding: Sharding) -> dict[Node, list[Node]]:
    """The sequences that are cut into many pieces, each with the ops that cut it."""
    cuts = collections.defaultdict(list)
    for node in graph.nodes:
        if packet(node) in _CUTS and node in sharding.strategies and node not in sharding.traded:
            x, held = node.args[0], sharding.placement(node.args[0])
            is_along = isinstance(held, Shard) and held.dim == arguments(node)["dim"] % value(x).ndim
            if is_along and sharding.is_anchored(x) and not sharding.is_whole(sharding.placement(node)):
                cuts[x].append(node)
    return {x: nodes for x, nodes in cuts.items() if sum(len(results_of(node)) for node in nodes) >= _LOOP}


class _Search:
    def __init__(self, graph: Graph, sharding: Sharding) -> None:
        self._graph, self._sharding = graph, sharding
        self._backward = downstream(graph, tangents(graph))

    def large_sums(self) -> Iterator[tuple[Node, Node]]:
        """The ops whose result is an activation that is summed over the ranks, as of a scatter along the sequence."""
        sharding = self._sharding
        for node, strategy in sharding.strategies.items():
            if not is_tensor(node) or not isinstance(strategy.results[0], Partial) or rule_for(node).is_costly:
                continue
            if node in self._backward and not sharding.is_whole(sharding.wanted.get(node)):
                continue  # the gradient of a table
            for x in tensor_operands(node):
                is_activation = value(x).is_floating_point() and sharding.is_anchored(x) and not sharding.is_traded(x)
                is_kept = 2 * size_in_bytes(node) > size_in_bytes(x)
                if is_activation and is_kept and sharding.is_whole(sharding.placement(x)):
                    yield node, x

    def stretch(self, starts: Collection[Node]) -> set[Node]:
        """`starts` and the ops after them, up to where the sequence can be sharded again."""
        found, pending = set(starts), list(starts)
        for node in pending:
            for x in _tensors_of(node):
                joining = [user for user in x.users if user not in found and self._continues(user, x)]
                found.update(joining)
                pending += joining
        return {node for node in found if node not in self._sharding.traded and rule_for(node).follow}

    def _continues(self, reader: Node, x: Node) -> bool:
        sharding, rule = self._sharding, rule_for(reader)
        if reader.op != "call_function" or rule.seed or not rule.reads_values:
            return False
        if packet(reader) is aten.add and packet(x) in (aten.select_scatter, aten.slice_scatter):
            return True  # autograd adds up the gradients of a loop's pieces
        if any(operand is x and sharding.is_whole(wanted) for operand, wanted in sharding.operand_placements(reader)):
            return False
        offers = (Offer(shard, tensor_operands(reader).index(x)) for shard in sharding.sequences_in(value(x)))
        return not (rule.is_costly and any(answer(rule, reader, offer, sharding) for offer in offers))

    def is_recurrent(self, cuts: Collection[Node]) -> bool:
        """Whether the loop takes single steps, or has a state that must move from one piece to the next."""
        sharding = self._sharding
        if sum(isinstance(sharding.placement(cut), Partial) for cut in cuts) >= _LOOP:
            return True
        forward = self.stretch(cuts) - self._backward
        summed = downstream(self._graph, [x for x in forward if isinstance(sharding.placement(x), Partial)])
        if any(rule_for(x).is_costly and isinstance(sharding.placement(x), Shard) for x in forward & summed):
            return True
        reads = (read for node in forward.difference(cuts) for read in sharding.operand_placements(node))
        return any(x in forward and sharding.is_anchored(x) and sharding.placement(x) != wanted for x, wanted in reads)

    def best_trade(self, node: Node, operand: Node, stretch: set[Node]) -> dict[Node, OpStrategy]:
        """Of the operand's dimensions, the one that reaches the most ops and divides them most evenly."""
        sharding, best, most = self._sharding, {}, 0.0
        sequence = sharding.placement(operand)
        assert isinstance(sequence, Shard)
        for dim, size in enumerate(value(operand).shape):
            if dim == sequence.dim or sharding.spread(size) is None:
                continue
            layout = Layout.contiguous(size, sharding.group.size)
            trade = self._flood(node, Offer(Shard(dim, layout), tensor_operands(node).index(operand)), stretch)
            largest = max(nominal(layout.size(rank)) for rank in range(sharding.group.size))
            evenness = nominal(size) / largest if isinstance(as_sympy(size), int) else sharding.group.size * _EVENNESS
            worth = len(stretch.intersection(trade.strategies)) * evenness
            if worth > most and self._loose_ends(trade, stretch) <= _MOST_LOOSE_ENDS:
                best, most = trade.strategies, worth
        return best

    def _loose_ends(self, trade: Sharding, stretch: set[Node]) -> int:
        """How many of the traded values an op of the stretch reads in another placement."""
        tensors = {x for node in stretch.intersection(trade.strategies) for x in _tensors_of(node)}
        sharded = {x for x in tensors if isinstance(trade.placement(x), Shard)}
        readers = {user for x in sharded for user in x.users} & stretch
        reads = (read for node in readers for read in trade.operand_placements(node))
        ends = {x for x, wanted in reads if x in sharded and wanted != trade.placement(x)}
        return sum(not self._sharding.sequences_in(value(x)) for x in ends)

    def _flood(self, start: Node, first: Offer, stretch: set[Node]) -> Sharding:
        """Pass the offer from op to op, and on to the cheap ops that feed the stretch."""
        trial, pending = Sharding(self._sharding.group), collections.deque([(start, first)])
        while pending:
            node, offer = pending.popleft()
            if node in trial.strategies:
                continue
            strategy = answer(rule_for(node), node, offer, trial)
            if strategy and self._is_usable(node, offer, strategy):
                trial.strategies[node] = strategy
                trial.layouts.update((shard.layout, None) for shard in strategy.shards)
                pending.extend(self._neighbours(node, trial, stretch))
        return trial

    def _neighbours(self, node: Node, trial: Sharding, stretch: set[Node]) -> Iterator[tuple[Node, Offer]]:
        edges = [*((x, trial.placement(x)) for x in _tensors_of(node)), *trial.operand_placements(node)]
        for x, shard in edges:
            producer, number = producer_of(x)
            if not is_ordered_shard(shard):
                continue
            if producer in stretch or self._is_cheap(producer):
                yield producer, Offer(shard, number, is_result=True)
            for user in x.users:
                if user in stretch and user not in trial.strategies:
                    yield user, Offer(shard, tensor_operands(user).index(x))

    def _is_cheap(self, node: Node) -> bool:
        """Such as a first state of zeros, or a filter."""
        return node not in self._sharding.strategies and node not in self._backward and not rule_for(node).is_costly

    def _is_usable(self, node: Node, offer: Offer, strategy: OpStrategy) -> bool:
        """What is summed over the traded dimension must lack the sequence, and be a gradient or a side result."""
        sharding = self._sharding
        for fake, placement in zip(results_of(node), strategy.results):
            if fake is not None and isinstance(placement, Partial):
                is_aside = node in self._backward or any(map(is_ordered_shard, strategy.results))
                if not is_aside or sharding.sequences_in(fake):
                    return False
            elif isinstance(placement, Shard) and placement.layout != offer.shard.layout:
                is_merged = any(x.dim == placement.dim for x in sharding.sequences_in(fake))
                if is_merged or sharding.has_empty_shard(placement.layout):
                    return False
        return not strategy.communicates


def _tensors_of(node: Node) -> list[Node]:
    return [node] if is_tensor(node) else [x for x in node.users if x.target is operator.getitem and is_tensor(x)]
