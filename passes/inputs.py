"""Decides in which form a graph takes each input. AOTAutograd never sees our tensor subclasses."""

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.dynamo import assume_static_address, is_module_state, is_parameter, source_name
from cp_compile.compat.tensors import detect_fake_mode
from cp_compile.ir.convention import BoundaryShard, ExtraInput, Form, Input
from cp_compile.passes.aliasing import can_stay_sharded, escaping_inputs, is_pristine
from cp_compile.passes.builder import fake_like
from cp_compile.passes.job import Job
from cp_compile.passes.masks.crossing import take_formula
from cp_compile.passes.nodes import value
from cp_compile.passes.sharding.boundaries import take_shard
from cp_compile.runtime.lazy_mask import LazyMask
from cp_compile.runtime.sharded import ShardedTensor


def take_inputs(graph: Graph, job: Job) -> None:
    """An input that the caller can see change is taken in full, unless it is only written to, and for inference."""
    escaping = escaping_inputs(graph)
    for number, node in enumerate(graph.find_nodes(op="placeholder")):
        form = Form.PLAIN
        if number in job.convention.caches:
            form = Form.CACHE
        elif number in job.convention.to_shard:
            form = _take(job, number, node, BoundaryShard(job.convention.to_shard[number]))
        elif isinstance(job.inputs[number], LazyMask):
            form = _take_mask(job, number, node, node in escaping)
        elif isinstance(job.inputs[number], ShardedTensor):
            form = _take_sharded(job, number, node, node in escaping)
        is_state, escapes = form is Form.PLAIN and is_module_state(node), node in escaping
        job.convention.inputs.append(
            Input(source_name(node), form, is_state, escapes and not is_pristine(node), escapes)
        )
        if job.averages and is_parameter(node) and value(node).requires_grad and node not in escaping:
            job.convention.averaged.append(number)
    job.is_parallel |= job.convention.takes_shards
    if not job.is_parallel:
        job.convention.averaged.clear()
    if any(x.is_written_shard for x in job.convention.inputs):
        for node, formal in zip(graph.find_nodes(op="placeholder"), job.convention.inputs):
            if formal.is_written:
                assume_static_address(node)


def _take_sharded(job: Job, number: int, node: Node, escapes: bool) -> Form:
    boundary, group, is_materialized, _ = job.inputs[number].__tensor_flatten__()[1]
    stays = not is_materialized and group == job.group and group.size > 1 and (not escapes or can_stay_sharded(node))
    return _take(job, number, node, boundary if stays and job.sharding.is_long(boundary.length(value(node))) else None)


def _take(job: Job, number: int, node: Node, boundary: BoundaryShard | None) -> Form:
    """As a shard, or with no `boundary` in full."""
    fake, group, length = value(node), job.group, None
    with detect_fake_mode(job.inputs) as mode:
        example = fake_like(fake, mode)
        if boundary:
            example = ops.to_local(example, *boundary, boundary.length(fake), group.size, group.rank)
            length = take_shard(node.graph, node, boundary, group)
        job.inputs[number] = example.requires_grad_(fake.requires_grad).clone()  # a leaf could not be written to
    if length is not None:
        job.inputs.append(length)
        job.convention.extra_inputs.append(ExtraInput(number, None))
    return Form.SHARD if boundary else Form.MATERIALIZED


def _take_mask(job: Job, number: int, node: Node, escapes: bool) -> Form:
    fake, mode = value(node), detect_fake_mode(job.inputs)
    contents = (fake if isinstance(fake, LazyMask) else job.inputs[number])._contents
    with mode:
        if contents.is_materialized or escapes:
            job.inputs[number] = torch.empty(fake.shape, dtype=fake.dtype, device=fake.device)
            return Form.MATERIALIZED
        job.inputs[number] = torch.empty((), dtype=fake.dtype, device=fake.device).expand(fake.shape)
    take_formula(node.graph, node, contents.formula, contents.operands)
    for operand, x in enumerate(contents.operands):
        job.inputs.append(fake_like(x, mode))
        job.convention.extra_inputs.append(ExtraInput(number, operand))
    return Form.FORMULA
