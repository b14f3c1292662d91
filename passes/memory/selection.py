"""Makes the scores behind a top-k a few queries at a time, so that their square never exists."""

import math

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.ir.sizes import nominal, same, same_shape
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.memory.chunking import drop_shape_readers
from cp_compile.passes.memory.tiles import TileGraph, Tiles
from cp_compile.passes.nodes import RESHAPES, arguments, aten, downstream, is_tensor, packet, upstream, value
from cp_compile.passes.sharding.rules import rule_for

#: Of the largest tensor of a tile, on a CPU and elsewhere.
CPU_BYTES, DEVICE_BYTES = 2 << 20, 1 << 30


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
        if is_by_row and job.sharding.is_long(scores.shape[-2]) and (tiles := Tiles(node)).compares(activations):
            _replace(graph, tiles)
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


def _replace(graph: Graph, tiles: Tiles) -> None:
    inside = [node for node in tiles.sharding.strategies if is_tensor(node)]
    drop_shape_readers(graph, {user for node in inside for user in node.users})
    largest = max(map(value, inside), key=lambda x: nominal(x.numel()))
    row_bytes = largest.numel() // tiles.length * largest.element_size()
    most = (CPU_BYTES if largest.is_cpu else DEVICE_BYTES) // row_bytes + 1
    with Builder(graph).before(tiles.selection) as build:
        subgraph = TileGraph(tiles, build)
        code = subgraph.code(tiles.selection)
        rows, shared = list(subgraph.rows.values()), list(subgraph.shared.values())
        call = build(ops.by_rows, rows, shared, [], code, ["rows"] * 2, 1, most, False, "", None)
        for item in list(tiles.selection.users):
            shape = value(item).shape
            by_query = build.reshape(build.item(call, item.args[1]), [tiles.length, math.prod(shape[:-2]), shape[-1]])
            item.replace_all_uses_with(
                build.reshape(build.contiguous(build(aten.permute.default, by_query, [1, 0, 2])), shape)
            )
