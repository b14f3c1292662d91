"""Marks where a Dynamo graph takes and returns shards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import Graph, GraphModule, Node

from cp_compile import ops
from cp_compile.comm.group import Group
from cp_compile.compat.dynamo import ends_in_return, extra_input
from cp_compile.ir.convention import BoundaryShard, Form, ShardOutput
from cp_compile.ir.placement import REPLICATED, is_ordered_shard
from cp_compile.ir.sizes import Size, as_sympy
from cp_compile.passes.aliasing import is_inference, is_pristine, storage_of, unshared_outputs
from cp_compile.passes.builder import Builder
from cp_compile.passes.caches.written import keys_and_values
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import append_output, aten, is_tensor, outputs_of, set_output, value
from cp_compile.passes.sharding.decisions import OpStrategy


def take_shard(graph: Graph, placeholder: Node, boundary: BoundaryShard, group: Group) -> Size | None:
    """Let `placeholder` be this rank's shard, while its readers go on seeing the full tensor.

    A shard does not tell the length of its sequence, and a piece that DDP cut from a graph may have no input
    that does. Then the length becomes a new last input, and is returned.
    """
    replicated, readers = value(placeholder), list(placeholder.users)
    length = boundary.length(replicated)
    given = {
        as_sympy(value(node)) for node in graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt)
    }
    is_missing = not getattr(as_sympy(length), "free_symbols", set()) <= given
    build = Builder(graph)
    with build.before(next(node for node in graph.nodes if node.op != "placeholder")):
        name = f"{placeholder.name}_length"
        argument = extra_input(graph, name, length) if is_missing else build.sizes(length)
        restored = graph.call_function(ops.from_local, (placeholder, *boundary, argument, group.size, group.rank))
    restored.meta["example_value"] = replicated
    for reader in readers:
        reader.replace_input_with(placeholder, restored)
    if not is_pristine(placeholder):
        with graph.inserting_before(graph.output_node()):
            graph.call_method("copy_", (placeholder, graph.call_function(ops.to_local, (restored, *restored.args[1:]))))
    return length if is_missing else None


def classify_outputs(graph: Graph, job: Job) -> None:
    """A finished inference call gives plain tensors, so that ``if rank == 0: save(out)`` works."""
    job.trained_outputs = {i for i, x in enumerate(outputs_of(graph)) if is_tensor(x) and value(x).requires_grad}
    takes_activations = any(x.form is Form.SHARD and not x.is_written for x in job.convention.inputs)
    is_finished = not job.trained_outputs and ends_in_return(job.module) and not takes_activations
    job.gathers_outputs = job.settings.outputs == "full" or (job.settings.outputs == "auto" and is_finished)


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


def keep_outputs_sharded(joint: Graph, job: Job) -> None:
    """Choose among the probed outputs. Cheap values that need no gradient, such as rotary tables, leave in full."""
    sharding = job.sharding
    for probe in joint.find_nodes(op="call_function", target=ops.probe):
        node, number = probe.args
        shard = next(iter(sharding.shards_for_readers(node)), REPLICATED)
        if not (is_ordered_shard(shard) and value(node).is_floating_point() and sharding.is_long(shard.layout.length)):
            continue
        if job.gathers_outputs or number >= job.convention.output_count:
            continue
        if sharding.is_anchored(node) or number in job.trained_outputs:
            boundary = job.sharded_outputs[number] = BoundaryShard(shard.dim, _number(shard.outer))
            sharding.strategies[probe] = OpStrategy([boundary.shard(shard.layout.length, job.group.size)], [REPLICATED])


def _number(size: Size) -> Size:
    """A plain int, if it is one."""
    return as_sympy(size) if isinstance(as_sympy(size), int) else size


def return_shards(graph: Graph, job: Job) -> None:
    """Return this rank's shard of each sharded output, and an empty tensor of its sizes.

    DDP's graph splitting cannot return the sizes themselves.
    """
    caches = keys_and_values(graph) if is_inference(graph) else {}
    with Builder(graph).before(graph.output_node()) as build:
        for number, boundary in job.sharded_outputs.items():
            node = outputs_of(graph)[number]
            outer, length = build.sizes((boundary.outer, boundary.length(value(node))))
            place = boundary.dim, outer, length, job.group.size, job.group.rank
            local = graph.call_function(ops.to_local, (node, *place))
            set_output(graph, number, local)
            is_symbolic = not isinstance(outer, int)
            empty = build(aten.empty.memory_format, [length, outer, 0], device="cpu")
            sizes = append_output(graph, empty)
            kind = storage_of(node) in caches, not is_pristine(node)
            job.convention.shards[number] = ShardOutput(boundary.dim, sizes, is_symbolic, *kind)
