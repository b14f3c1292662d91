"""Makes the scores behind a top-k a few queries at a time, so that their square never exists."""

import math

from torch.fx import Graph, Node

from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import as_sympy, nominal, same, same_shape
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.memory.chunking import drop_shape_readers
from cp_compile.passes.memory.footprint import ROW_BYTES
from cp_compile.passes.memory.tiles import TileGraph, growth
from cp_compile.passes.nodes import RESHAPES, arguments, aten, downstream, is_tensor, packet, upstream, value
from cp_compile.passes.sharding.decisions import Sharding
from cp_compile.passes.sharding.rule import Offer, answer
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.tokenwise import ignores_positions

#: Of the largest tensor of a tile, on a CPU and elsewhere.
CPU_BYTES, DEVICE_BYTES = 2 << 20, 1 << 30
#: How many such tensors a tile holds at once.
_SQUARES = 3


def _selections(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.topk.default)


def fold_batches(graph: Graph, job: Job) -> None:
    scoring = upstream(graph, _selections(graph))
    for node in filter(scoring.__contains__, graph.find_nodes(op="call_function", target=aten.bmm.default)):
        _fold_batch(graph, node)
    graph.eliminate_dead_code()


def tile_selections(graph: Graph, job: Job) -> None:
    activations = downstream(graph, [node for node in graph.nodes if rule_for(node).is_costly])
    for node in _selections(graph):
        scores = value(node.args[0])
        is_by_row = scores.ndim > 1 and arguments(node)["dim"] in (-1, scores.ndim - 1)
        if is_by_row and job.sharding.is_long(scores.shape[-2]) and (found := _Scores(node)).compares(activations):
            _replace(graph, found)
    graph.eliminate_dead_code()


def _fold_batch(graph: Graph, product: Node) -> None:
    """``matmul`` broadcasts the keys to each query. One product of all the queries' rows needs no such copy."""
    left, expanded = product.args
    while packet(expanded) in (*RESHAPES, aten.clone) and expanded.target is not aten.view.dtype:
        expanded = expanded.args[0]
    if packet(expanded) is not aten.expand or not same_shape(
        value(expanded).shape[-2:], value(product.args[1]).shape[1:]
    ):
        return
    keys, (_, rows, inner) = expanded.args[0], value(left).shape
    shape, lead = value(keys).shape, value(expanded).shape[:-2]
    batch, width = lead[:-1], shape[-1]
    if not lead or same(lead[-1], 1) or not same_shape(shape[:-2], [*batch, 1]):
        return
    with Builder(graph).before(product) as build:
        queries = build.reshape(left, [math.prod(batch), lead[-1] * rows, inner])
        folded = build(aten.bmm.default, queries, build.reshape(keys, [math.prod(batch), inner, width]))
        product.replace_all_uses_with(build.reshape(folded, value(product).shape))


class _Scores:
    """The ops ahead of a top-k that make squares. The rules say where each has its queries."""

    def __init__(self, selection: Node) -> None:
        self.selection, scores = selection, value(selection.args[0])
        self.queries = Layout.contiguous(scores.shape[-2], 2)
        self.sharding = Sharding(Group("", 0, 2), layouts={self.queries: None})
        square = nominal(scores.shape[-2] * scores.shape[-1])
        pending = [(selection, Shard(scores.ndim - 2, self.queries))]
        for node, shard in pending:
            if node not in self.sharding.strategies and self._adopt(node, shard) and not self._is_first(node):
                large = (x for x in self.sharding.operand_placements(node) if nominal(value(x[0]).numel()) >= square)
                pending += [(x, wanted) for x, wanted in large if isinstance(wanted, Shard)]

    def _adopt(self, node: Node, shard: Shard) -> bool:
        strategy = answer(rule_for(node), node, Offer(shard, 0, is_result=True), self.sharding)
        if not strategy or node.target is aten.view.dtype or strategy.results[0] != shard:
            return False
        if not ignores_positions(node, strategy) or any(growth(x, self.queries) is None for x in strategy.shards):
            return False
        self.sharding.strategies[node] = strategy
        return True

    def _is_first(self, node: Node) -> bool:
        """Whether it is a product of the queries with something that they all share."""
        return rule_for(node).is_costly and not all(self.sharding.strategies[node].operands)

    def compares(self, activations: set[Node]) -> bool:
        """Whether the queries meet keys, rather than weights, and nothing but the top-k needs the scores."""
        inside = self.sharding.strategies.keys()
        products = [node for node in inside if self._is_first(node)]
        shared = [x for node in products for x, wanted in self.sharding.operand_placements(node) if not wanted]
        scores = downstream(self.selection.graph, products) & inside - {self.selection}
        readers = {user for node in scores for user in node.users if rule_for(user).reads_values}
        return not activations.isdisjoint(shared) and readers <= inside


def _replace(graph: Graph, scores: _Scores) -> None:
    inside, exits = scores.sharding.strategies, list(scores.selection.users)
    drop_shape_readers(graph, {user for node in filter(is_tensor, inside) for user in node.users})
    largest = max(map(value, filter(is_tensor, inside)), key=lambda x: nominal(x.numel()))
    row_bytes = largest.numel() // scores.queries.length * largest.element_size()
    most = (CPU_BYTES if largest.is_cpu else DEVICE_BYTES) // row_bytes + 1
    with Builder(graph).before(scores.selection) as build:
        node, results = TileGraph(scores.sharding, scores.queries, inside, build).call(exits, 1, most, fuses=False)
    node.meta[ROW_BYTES] = _SQUARES * as_sympy(row_bytes)
    for old, new in zip(exits, results):
        old.replace_all_uses_with(new)
