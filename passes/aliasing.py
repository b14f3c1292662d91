"""Which tensors of a Dynamo graph share storage, or are written to. Such a graph is not functional."""

import collections

import torch
from torch.fx import Graph, Node

from cp_compile.compat.dynamo import data_attribute
from cp_compile.compat.tensors import is_foreign_subclass, is_transformed, storage_id, view_base, write_count
from cp_compile.passes.nodes import is_tensor, name_of, outputs_of, tensor_operands, value

_READERS: tuple[str, ...] = ("getitem", "expand", "expand_as", "reshape", "view", "flatten", "transpose", "permute")
_READERS += ("squeeze", "unsqueeze", "contiguous", "clone", "repeat_interleave", "size", "sym_size")


def has_hidden_writes(node: Node) -> bool:
    """Whether a Dynamo graph reaches the node's storage through ``.data``, which counts no versions."""
    exposed = node.graph.find_nodes(op="call_function", target=data_attribute)
    return any(storage_id(value(x.args[0])) == storage_id(value(node)) for x in exposed)


def is_pristine(node: Node) -> bool:
    """Whether nothing in a Dynamo graph writes to the node's storage."""
    return write_count(value(node)) == 0 and not has_hidden_writes(node)


def is_unchanged_between(node: Node, start: Node, stop: Node) -> bool:
    """Whether nothing writes to the node's storage between two others. Any op but a few known readers might."""
    if is_pristine(node):
        return True
    if not is_inference(node.graph):  # a later write would reach what attention saves
        return False
    users = []
    while (start := start.next) is not stop:
        users += [start] if storage_of(node) in map(storage_of, tensor_operands(start)) else []
    return not has_hidden_writes(node) and all(name_of(x) in _READERS and "out" not in x.kwargs for x in users)


def is_inference(graph: Graph) -> bool:
    """A view of a parameter says that it requires a gradient, also where none is recorded."""
    given = {storage_of(x) for x in graph.find_nodes(op="placeholder") if _is_strided(x) and is_pristine(x)}
    trained = [x for x in graph.nodes if is_tensor(x) and value(x).requires_grad]
    return all(_is_strided(x) and storage_of(x) in given for x in trained)


def _is_strided(node: Node) -> bool:
    return is_tensor(node) and value(node).layout == torch.strided and not is_transformed(value(node))


def can_stay_sharded(written: Node) -> bool:
    """Whether a graph can write to this rank's shard of an input. No output may view it, and autograd not need it."""
    returned = {storage_of(node) for node in outputs_of(written.graph) if is_tensor(node)}
    is_seen = storage_of(written) in returned or has_hidden_writes(written)
    return not (is_seen or value(written).requires_grad) and is_inference(written.graph)


def storage_of(node: Node) -> int:
    """A tensor that has none, such as a sparse or a batched one, stands for its own."""
    return storage_id(view_base(value(node))) if _is_strided(node) else id(value(node))


def escaping_inputs(graph: Graph) -> set[Node]:
    """The inputs that the caller can see change: those written to, or viewed by an output."""
    returned = {storage_of(node) for node in outputs_of(graph) if is_tensor(node)}
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    return {node for node in inputs if not is_pristine(node) or storage_of(node) in returned}


def unshared_outputs(graph: Graph) -> dict[int, Node]:
    """By number, the plain tensors that share storage with nothing else that the caller sees."""
    outputs = outputs_of(graph)
    users = collections.Counter(map(storage_of, filter(is_tensor, [*graph.find_nodes(op="placeholder"), *outputs])))
    return {
        number: node
        for number, node in enumerate(outputs)
        if is_tensor(node) and not is_foreign_subclass(value(node))
        if value(node).ndim and value(node).layout == torch.strided and users[storage_of(node)] == 1
    }
