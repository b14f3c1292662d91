"""Runs a language model's head and loss a few tokens at a time, so that no rank holds its logits.

Where the loss is one number, the forward pass also works out the head's gradients for an upstream gradient of 1,
and the backward pass scales them. Otherwise the backward pass computes the logits again.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cp_compile import ops
from cp_compile.compat.aot import tangents
from cp_compile.compat.tensors import library_of
from cp_compile.ir.sizes import as_sympy
from cp_compile.passes.builder import Builder
from cp_compile.passes.communication.ordering import COMMUNICATING
from cp_compile.passes.job import Job
from cp_compile.passes.linearity import is_linear
from cp_compile.passes.memory.logits import PRODUCTS, REDUCTIONS, Region, is_head
from cp_compile.passes.memory.subgraph import Operand, Subgraph, Unsupported
from cp_compile.passes.nodes import SIZE_QUERIES, aten, downstream, packet, save, upstream, value

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def chunk_logits(graph: Graph, job: Job) -> None:
    backward = downstream(graph, tangents(graph))
    for head in [node for node in graph.nodes if node not in backward and is_head(node)]:
        if head.users:
            drop_shape_readers(graph, Region(head).exits)
            with contextlib.suppress(Unsupported):
                _chunk(graph, Region(head), fuses=job.settings.compiler == "inductor")


def drop_shape_readers(graph: Graph, readers: Iterable[Node]) -> None:
    """Of `readers`, those that would keep a tensor alive for its size or its type."""
    for node in sorted(readers):
        if packet(node) in SIZE_QUERIES:
            with Builder(graph).before(node) as build:
                build.replace_size(node)
        elif packet(node) is aten._assert_tensor_metadata:
            graph.erase_node(node)


def _chunk(graph: Graph, region: Region, fuses: bool) -> None:
    """It changes nothing if it raises."""
    if not all(packet(node) in (*PRODUCTS, *REDUCTIONS, aten.gather) for node in region.exits):
        raise Unsupported
    backward = downstream(graph, tangents(graph))
    early, late = ([node for node in region.exits if (node in backward) == side] for side in (False, True))
    if not early or any(packet(node) in PRODUCTS for node in early):
        raise Unsupported  # an MLP, whose products would all have to run twice
    passes = [(exits, _subgraph(graph, region, exits)) for exits in (early, late) if exits]
    if any(set(subgraph.operands).intersection(_delayed(graph, exits)) for exits, subgraph in passes):
        raise Unsupported
    with contextlib.suppress(Unsupported):
        subgraph = _subgraph(graph, region, early + late)
        return _in_one_pass(graph, region, early, late, subgraph, fuses)
    for exits, _ in passes:  # the second reads what the first has replaced
        _replace(graph, exits, _call(graph, exits, _subgraph(graph, region, exits), fuses, lambda build, x: x))
    graph.eliminate_dead_code()


def _subgraph(graph: Graph, region: Region, exits: Sequence[Node]) -> Subgraph:
    return Subgraph(region, exits, downstream(graph, exits))


def _delayed(graph: Graph, exits: Sequence[Node]) -> list[Node]:
    """What must wait for the last exit: the others' readers, and any collective after one of those, to keep order."""
    found, has_collective = dict.fromkeys(exits[:-1]), False
    for node in itertools.takewhile(lambda node: node is not exits[-1], graph.nodes):
        is_collective = node.target in COMMUNICATING
        if (is_collective and has_collective) or not found.keys().isdisjoint(node.all_input_nodes):
            found[node], has_collective = None, has_collective or is_collective
    return sorted(found)


def _call(
    graph: Graph, exits: Sequence[Node], subgraph: Subgraph, fuses: bool, fetch: Callable[[Builder, Node], Node]
) -> list[Node]:
    """The op's results, ahead of the last of `exits`."""
    with Builder(graph).before(exits[-1]) as build:

        def matrix(found: Operand) -> Node:
            x, lead = fetch(build, found.node), list(found.lead or ())
            columns = list(value(x).shape[-1:]) if found.has_columns else []
            return build.reshape(build(aten.expand.default, x, lead + columns), [math.prod(lead), *(columns or [1])])

        shared = [fetch(build, found.node) for found in subgraph.shared.values()]
        node = build(ops.by_rows, list(map(matrix, subgraph.rows.values())), shared, *subgraph.attributes, None, fuses)
        results = [build.item(node, number) for number in range(len(value(node)))]
    if node not in downstream(graph, tangents(graph)):
        save(node)
    return results


def _replace(graph: Graph, exits: Sequence[Node], results: Sequence[Node]) -> None:
    delayed = _delayed(graph, exits)
    with Builder(graph).before(exits[-1]) as build:
        for node, result in zip(exits, results):
            node.replace_all_uses_with(build.reshape(result, value(node).shape))
    for node in delayed:
        exits[-1].prepend(node)


def _in_one_pass(
    graph: Graph, region: Region, early: list[Node], late: list[Node], subgraph: Subgraph, fuses: bool
) -> None:
    needed = upstream(graph, late)
    sources = [node for node in tangents(graph) if node in needed]
    if len(sources) != 1 or value(sources[0]).ndim or any(value(x).dtype == torch.float16 for x in region.wide):
        raise Unsupported  # float16 needs its loss scale from the start
    is_checkpointed = any(node.meta.get("recompute") in _RECOMPUTED for node in region.wide)
    if is_checkpointed or (isinstance(as_sympy(region.rows), int) and region.rows < region.inner):
        raise Unsupported  # it would save a gradient the size of the weight, where the user wants less saved
    (tangent,), place = sources, early[-1]
    varying = downstream(graph, sources) & needed
    inputs = upstream(graph, subgraph.operands)
    delayed = set(_delayed(graph, early))
    copied = {x for x in inputs if x is tangent or x in delayed or (x > place and x.op == "call_function")}
    if not all(is_linear(node, varying) for node in varying - {tangent}):
        raise Unsupported
    if not inputs.isdisjoint(early):
        raise Unsupported
    if not all(map(_is_repeatable, copied - {tangent})) or any(x.op == "get_attr" and x > place for x in inputs):
        raise Unsupported

    @functools.cache
    def fetch(build: Builder, node: Node) -> Any:
        """`node` as it is for a tangent of 1, computed ahead of `place`."""
        if node not in copied:
            return node
        if node is tangent:
            return build.full([], 1, value(tangent))
        if isinstance(value(node), torch.SymInt):
            return value(node)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), functools.partial(fetch, build))
        return build(node.target, *args, **kwargs)

    results = _call(graph, early, subgraph, fuses, fetch)
    _replace(graph, early, results)
    for node, result in zip(late, results[len(early) :]):
        with Builder(graph).before(node) as build:
            scaled = build.cast(build(aten.mul.Tensor, result, tangent), value(node).dtype)
            node.replace_all_uses_with(build.reshape(scaled, value(node).shape))
    graph.eliminate_dead_code()


def _is_repeatable(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return library_of(node.target) in (None, "aten", "prims") and not (is_random or node.is_impure())
