"""Reads FX nodes, in Dynamo's graphs and in ATen graphs alike."""

import operator
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from cp_compile import errors
from cp_compile.compat.aot import tangents
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import library_of, schema_of
from cp_compile.ir.sizes import Size, dim_order, nominal, same

aten, prims = torch.ops.aten, torch.ops.prims

SIZE_QUERIES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)
RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)

_TORCH, _OURS = (f"{Path(module.__file__).parent}/" for module in (torch, errors))  # type: ignore[arg-type]


def value(x: Any) -> Any:
    """The fake value of a node; anything else stands for itself."""
    if isinstance(x, Node):
        return x.meta["val"] if "val" in x.meta else x.meta.get("example_value")
    return x


def values(args: Any) -> Any:
    return torch.fx.map_arg(args, value)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(value(x), Tensor)


def tensor_operands(node: Node) -> list[Node]:
    """In order, with repeats. An operand's place in this list is its slot."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return [x for x in found if is_tensor(x)]


def with_operands(node: Node, operands: Sequence[Node]) -> tuple[Any, Any]:
    """The node's args and kwargs with other tensors in its slots."""
    remaining = iter(operands)
    return torch.fx.map_arg((node.args, node.kwargs), lambda x: next(remaining) if is_tensor(x) else x)


def arguments(node: Node, op: Any = None) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    formal = schema_of(op or node.target).arguments
    defaults = {arg.name: arg.default_value for arg in formal}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def packet(node: Node) -> Any:
    """The op without its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def view_source(node: Node) -> Node:
    """The ATen node that owns `node`'s storage."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def downstream(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def upstream(graph: Graph, ends: Iterable[Node]) -> set[Node]:
    found = set(ends)
    for node in reversed(graph.nodes):
        found.update(node.all_input_nodes if node in found else ())
    return found


def forward_pass(joint: Graph) -> set[Node]:
    """What the outputs and the effects that wait for no upstream gradient need."""
    ends = {*joint.output_node().all_input_nodes, *(node for node in joint.nodes if not node.users)}
    return upstream(joint, ends - downstream(joint, tangents(joint)) - {joint.output_node()})


def is_dense(x: Tensor) -> bool:
    """Whether `x` is a permutation of a contiguous tensor."""
    step = 1
    for dim in reversed(dim_order(x)):
        if not same(x.shape[dim], 1) and hint(x.stride(dim)) != step:
            return False
        step *= hint(x.shape[dim])
    return True


def source_line(node: Node) -> str:
    """The innermost frame outside torch and this package, as ``file:line (code)``."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith((_TORCH, _OURS))] or frames
    return "{}:{} ({})".format(*frames[-1]) if frames else "an unknown line"


def results_of(node: Node) -> list[Any]:
    fake = value(node)
    return list(fake) if isinstance(fake, list | tuple) else [fake]


def reduced_dims(node: Node) -> list[int]:
    named, ndim = arguments(node), value(node.args[0]).ndim
    dims = named.get("dim", named.get("dims"))
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


def first_entry(start: Any, size: Size) -> Size:
    """Where a slice begins."""
    start = value(start or 0)
    return torch.sym_max(start + size, 0) if start < 0 else start


def index_dims(indices: Sequence[Node | None], ndim: int) -> tuple[range, list[int | None]]:
    """For ``x[indices]``: the result's dimensions that the indices span, and where each other one of x goes."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    width = max(value(indices[dim]).ndim for dim in used)
    first = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    kept = iter([*range(first), *range(first + width, ndim - len(used) + width)])
    return range(first, first + width), [None if dim in used else next(kept) for dim in range(ndim)]


def size_in_bytes(node: Node) -> int:
    return nominal(value(node).numel()) * value(node).element_size()


def name_of(node: Node) -> str:
    """The op's name, whether it was called as a function, as a method or through ATen."""
    if node.target is getattr:
        return str(node.args[1])
    if node.op == "call_method":
        return str(node.target)
    name = getattr(packet(node), "__name__", "") if node.op == "call_function" else ""
    library = library_of(node.target)  # another library's "softmax" may be anything
    return name if library in (None, "aten", "prims", "torch_attn") else f"{library}::{name}"


def is_recomputed(node: Node) -> bool:
    """Whether a checkpoint asks for that."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save(node: Node) -> None:
    """Never compute `node` a second time in the backward pass, whatever the checkpoint policy."""
    for each in (node, *(user for user in node.users if user.target is operator.getitem)):
        each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def all_nodes(module: GraphModule) -> list[Node]:
    return [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]


def device_of(graph: Graph) -> torch.device:
    devices = [value(node).device for node in graph.nodes if is_tensor(node)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def outputs_of(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


def set_output(graph: Graph, number: int, node: Node) -> int:
    """Returns `number`, which may be one past the last."""
    outputs = outputs_of(graph)
    outputs[number : number + 1] = [node]
    graph.output_node().args = (tuple(outputs),)
    return number


def append_output(graph: Graph, node: Node) -> int:
    return set_output(graph, len(outputs_of(graph)), node)
