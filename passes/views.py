"""Has eager code make the views that a Dynamo graph returns, so that what they view can be a shard."""

import collections
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile.compat.tensors import is_foreign_subclass, is_torch_function, is_transformed
from cp_compile.ir.convention import UnaryOp, ViewOutput
from cp_compile.passes.aliasing import is_pristine, storage_of
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import aten, is_tensor, outputs_of, set_output, tensor_operands, value
from cp_compile.runtime.sharded import ShardedTensor

#: By the number of an output, the nodes that lead to it by view ops.
Family = dict[int, list[Node]]


def return_input_views(graph: Graph, job: Job) -> None:
    inputs = graph.find_nodes(op="placeholder")
    for base, family in _families(graph) if job.settings.outputs != "full" else ():
        if base in inputs and isinstance(job.inputs[inputs.index(base)], ShardedTensor):
            leave_to_eager_code(graph, job, family, inputs.index(base), is_of_input=True)


def return_view_bases(graph: Graph, job: Job) -> None:
    """Outputs that are views of one tensor leave as that tensor."""
    inputs = set(map(storage_of, filter(is_tensor, graph.find_nodes(op="placeholder"))))
    for base, family in _families(graph) if not job.gathers_outputs else ():
        if len(family) > 1 and storage_of(base) not in inputs:
            leave_to_eager_code(graph, job, family, min(family), is_of_input=False)
            set_output(graph, min(family), base)


def _families(graph: Graph) -> list[tuple[Node, Family]]:
    """The outputs that share a storage, where all follow from one base that nothing writes to."""
    by_storage: dict[int, Family] = collections.defaultdict(dict)
    for number, node in enumerate(outputs_of(graph)):
        if is_tensor(node) and value(node).layout == torch.strided and not is_foreign_subclass(value(node)):
            by_storage[storage_of(node)][number] = view_chain(node)
    found = []
    for family in by_storage.values():
        base, *others = {chain[0] for chain in family.values()}
        found += [(base, family)] if not others and is_pristine(base) else []
    return found


def leave_to_eager_code(graph: Graph, job: Job, family: Family, base: int, is_of_input: bool) -> None:
    with Builder(graph).before(graph.output_node()) as build:
        for number, (_, *views) in family.items():
            set_output(graph, number, build(aten.empty.memory_format, [0], device=job.device))
            job.convention.views[number] = ViewOutput(base, is_of_input, view_ops(views))


def view_ops(views: list[Node]) -> list[UnaryOp]:
    return [UnaryOp(x.target, x.args[1:], dict(x.kwargs)) for x in views]


def view_chain(node: Node) -> list[Node]:
    """`node` last, after those from which it follows by view ops with constant arguments."""
    source: Any = node.args[0] if node.args else None
    is_torchs = node.op == "call_method" or node.target in (getattr, operator.getitem) or is_torch_function(node.target)
    if not (is_torchs and is_tensor(source) and tensor_operands(node) == node.all_input_nodes == [source]):
        return [node]
    if is_transformed(value(source)) or value(source).layout != torch.strided or is_foreign_subclass(value(source)):
        return [node]
    is_view = storage_of(source) == storage_of(node) and value(source).requires_grad == value(node).requires_grad
    return [*view_chain(source), node] if is_view else [node]
