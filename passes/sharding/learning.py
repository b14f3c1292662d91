"""Shards a graph that comes ahead of the first attention, where nothing names the sequence.

It runs replicated once. When a later graph shards one of its outputs, it is compiled again with that axis.
"""

from torch.fx import Graph

from cp_compile import ops
from cp_compile.compat.aot import input_number
from cp_compile.compat.dynamo import recompile_unless
from cp_compile.passes.aliasing import unshared_outputs
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import set_output, value
from cp_compile.passes.reports import first_heavy_node
from cp_compile.runtime.provenance import provenance


def apply_learned_axes(graph: Graph, job: Job) -> None:
    if job.is_parallel or not first_heavy_node(job.module):
        return
    known = provenance().sequence_dims
    outputs = {number: node for number, node in unshared_outputs(graph).items() if value(node).is_floating_point()}
    keys = {number: f"{node.meta.get('stack_trace')}{value(node).ndim}" for number, node in outputs.items()}
    with Builder(graph).before(graph.output_node()) as build:
        for number in (number for number, key in keys.items() if key in known):
            set_output(graph, number, build(ops.sequence_axis, outputs[number], known[keys[number]]))
            job.is_parallel = True
    if keys and not job.is_parallel:
        job.convention.output_keys = keys
        recompile_unless(lambda: known.keys().isdisjoint(keys.values()), "a later graph has named the sequence")


def find_input_axes(joint: Graph, job: Job) -> None:
    for placeholder in joint.find_nodes(op="placeholder"):
        number, shard = input_number(placeholder), job.sharding.wanted.get(placeholder)
        if number is not None and shard and shard.is_plain:
            job.input_axes[number] = shard.dim


def teach_axes(_: Graph, job: Job) -> None:
    record = provenance()
    for number, dim in job.input_axes.items():
        if key := record.keys.get(job.inputs[number]):
            record.sequence_dims.setdefault(key, dim)
