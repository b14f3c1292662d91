"""Whether an op is linear in those of its operands that vary."""

import operator
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from cp_compile.passes.nodes import (
    RESHAPES,
    arguments,
    aten,
    is_tensor,
    packet,
    prims,
    tensor_operands,
    value,
    view_source,
)

#: Ops that move, copy or add up the entries of their float operands.
ADDITIVE = (
    *(*RESHAPES, aten.permute, aten.alias, aten.detach, aten.clone, aten.expand, prims.convert_element_type),
    *(aten.slice, aten.select, aten.index, aten._unsafe_index, aten.where, aten.cat, aten.constant_pad_nd),
    *(aten.slice_scatter, aten.select_scatter, aten.scatter_add, aten.neg, aten.add, aten.sub, aten.sum),
    *(aten.index_put, aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate, aten.scatter, aten.gather),
    operator.getitem,
)


def is_affine(node: Node, varying: Collection[Node]) -> bool:
    """Whether it commutes with a mean."""
    changing = [x for x in tensor_operands(node) if x in varying]
    if not is_tensor(node) or node.target is aten.view.dtype or "reduce" in node.kwargs:
        return False
    if not all(value(x).is_floating_point() for x in (node, *changing)):
        return False
    if packet(node) in (aten.mul, aten.mm, aten.bmm):
        return len(changing) == 1
    if packet(node) in (aten.div, aten.tanh_backward):
        return changing == [node.args[0]] and not node.kwargs.get("rounding_mode")
    return packet(node) in ADDITIVE


def is_linear(node: Node, varying: Collection[Node]) -> bool:
    """Whether it also commutes with a factor."""
    if node.op == "call_function" and _is_backward_op(node):
        named = arguments(node)
        return all(name.startswith("grad") for name, x in named.items() if _varies(x, varying))
    if packet(node) in (prims.fma, aten.addmm, aten.baddbmm):
        term, *factors = node.args[::-1] if packet(node) is prims.fma else node.args
        return term in varying and sum(x in varying for x in factors) == 1
    if "grouped_mm" in str(node.target):
        return sum(x in varying for x in tensor_operands(node)) == 1
    if packet(node) in (aten.split, aten.split_with_sizes, aten.unbind, aten.mean, aten.repeat, prims.rev):
        return True
    if packet(node) not in ADDITIVE:
        return is_affine(node, varying)
    terms: Any = [x for x in tensor_operands(node) if value(x).is_floating_point()]
    if packet(node) in (aten.add, aten.sub):
        terms = node.args
    elif packet(node) in (aten.constant_pad_nd, aten.scatter) and "value" in arguments(node):
        terms = [*terms, arguments(node)["value"]]
    return is_affine(node, varying) and all(x in varying or _is_zero(x) for x in terms)


def _is_backward_op(node: Node) -> bool:
    return "backward" in str(node.target) and "grouped_mm" not in str(node.target)


def _varies(arg: Any, varying: Collection[Node]) -> bool:
    return any(x in varying for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Node))


def _is_zero(x: Any) -> bool:
    x = view_source(x) if is_tensor(x) else x
    return x.args[-1] == 0 if is_tensor(x) and packet(x) in (aten.full, aten.scalar_tensor) else x == 0
