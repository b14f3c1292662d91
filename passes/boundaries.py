"""Marks where a Dynamo graph takes and returns shards."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cp_compile import ops
from cp_compile import torch_internals as internals
from cp_compile.collectives import Group
from cp_compile.layout import Shard, Size, formula
from cp_compile.passes.factors import Split
from cp_compile.passes.nodes import Builder, aten, is_pristine, is_tensor, value
from cp_compile.passes.propagate import Sharding


class Edge(NamedTuple):
    """How a tensor is sharded between graphs. It says nothing of the length, so guards need not."""

    dim: int
    outer: int = 1

    def length(self, whole: Tensor) -> Size:
        return whole.shape[self.dim] // self.outer


def outputs_of(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


def _storage(node: Node) -> int:
    return internals.storage_id(internals.base(value(node)))


def escaping_inputs(graph: Graph) -> set[Node]:
    """The inputs that the caller can see change: those written to, or viewed by an output."""
    returned = {_storage(node) for node in outputs_of(graph) if is_tensor(node)}
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    return {node for node in inputs if not is_pristine(node) or _storage(node) in returned}


def take_shard(graph: Graph, placeholder: Node, edge: Edge, group: Group) -> Size | None:
    """Let `placeholder` be this rank's shard, while its readers go on seeing the whole tensor.

    A shard does not tell the length of its sequence, and a piece that DDP cut from a graph may have no input
    that does. Then the length becomes a new last input, and is returned.
    """
    whole, readers = value(placeholder), list(placeholder.users)
    length = edge.length(whole)
    given = {
        formula(value(node)) for node in graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt)
    }
    is_missing = not getattr(formula(length), "free_symbols", set()) <= given
    build = Builder(graph)
    with build.before(next(node for node in graph.nodes if node.op != "placeholder")):
        name = f"{placeholder.name}_length"
        argument = internals.extra_input(graph, name, length) if is_missing else build.sizes(length)
        restored = graph.call_function(ops.from_local, (placeholder, *edge, argument, group.size, group.rank))
    restored.meta["example_value"] = whole
    for reader in readers:
        reader.replace_input_with(placeholder, restored)
    return length if is_missing else None


def unshared_outputs(graph: Graph) -> dict[int, Node]:
    """By number, the plain tensors that share storage with nothing else that the caller sees."""
    outputs = outputs_of(graph)
    users = collections.Counter(map(_storage, filter(is_tensor, [*graph.find_nodes(op="placeholder"), *outputs])))
    return {
        number: node
        for number, node in enumerate(outputs)
        if is_tensor(node) and not internals.is_foreign_subclass(value(node))
        if value(node).ndim and value(node).layout == torch.strided and users[_storage(node)] == 1
    }


@contextmanager
def probed_outputs(module: GraphModule, forward_only: bool = False) -> Iterator[None]:
    """Number the outputs that may leave as shards. With none that needs a gradient, no backward pass is traced."""
    graph = module.graph
    outputs, output = outputs_of(graph), graph.output_node()
    probes = list(outputs)
    with graph.inserting_before(output):
        for number, node in unshared_outputs(graph).items():
            probes[number] = graph.call_function(ops.probe, (node, number))
        added = set(probes) - set(outputs)
        if forward_only:
            probes = [graph.call_method("detach", (x,)) if is_tensor(old) else x for x, old in zip(probes, outputs)]
    output.args = (tuple(probes),)
    module.recompile()
    yield
    output.args = (tuple(outputs),)
    for node in sorted({*probes, *added} - set(outputs), reverse=True):
        graph.erase_node(node)


def keep_outputs_sharded(joint: Graph, sharding: Sharding, allowed: Callable[[int, bool], bool]) -> dict[int, Edge]:
    """Choose the probed outputs that leave as shards. `allowed` gets a number, and whether it is anchored."""
    found = {}
    for probe in joint.find_nodes(op="call_function", target=ops.probe):
        node, number = probe.args
        shard = sharding.placement(node)
        if not (
            type(shard) is Shard and value(node).is_floating_point() and sharding.axes.is_long(shard.layout.length)
        ):
            continue
        if isinstance(formula(shard.outer), int) and allowed(number, sharding.is_anchored(node)):
            found[number] = Edge(shard.dim, formula(shard.outer))
            leaving = ops.edge_shard(*found[number], shard.layout.length, sharding.axes.group.size)
            sharding.splits[probe] = Split([leaving], [None])
    return found


def return_shards(graph: Graph, edges: Mapping[int, Edge], group: Group) -> None:
    """Return this rank's shard of each of these outputs, and after all outputs an empty tensor of each one's length.

    DDP's graph splitting cannot return the length itself.
    """
    outputs, build = outputs_of(graph), Builder(graph)
    with build.before(graph.output_node()):
        for number, edge in edges.items():
            length = build.sizes(edge.length(value(outputs[number])))
            with graph.inserting_before(graph.output_node()):
                outputs[number] = graph.call_function(
                    ops.to_local, (outputs[number], *edge, length, group.size, group.rank)
                )
            outputs.append(build(aten.empty.memory_format, [length, 0], device="cpu"))
    graph.output_node().args = (tuple(outputs),)
