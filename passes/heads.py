"""Clears the way for `chunking` in a Dynamo graph: logits that are sliced, or returned beside their loss."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch.nn.functional as F
from torch.fx import Graph, Node

from cp_compile import torch_internals as internals
from cp_compile.logits import Head, Step
from cp_compile.passes.boundaries import outputs_of, unshared_outputs
from cp_compile.passes.capture.scores import name_of
from cp_compile.passes.nodes import Builder, aten, downstream, is_pristine, is_tensor, same, value
from cp_compile.passes.wide import is_worth_chunking

_ELEMENTWISE = ("float", "to", "contiguous", "mul", "div", "truediv", "tanh")


class Logits(NamedTuple):
    """A wide linear layer, and the elementwise ops with constants that follow it."""

    linear: Node
    tail: list[Node]

    @staticmethod
    def at(node: Node, ranks: int) -> Logits | None:
        tail: list[Node] = []
        while name_of(node) in _ELEMENTWISE and len(node.all_input_nodes) == 1 and is_tensor(node.args[0]):
            if not (node.op == "call_method" or internals.is_torch_function(node.target) or _is_operator(node)):
                return None
            tail, node = [node, *tail], node.args[0]
        if node.target is not F.linear or node.kwargs:
            return None
        tensors = [*tail, node, *node.all_input_nodes]
        if not all(is_tensor(x) and is_pristine(x) and not internals.is_foreign_subclass(value(x)) for x in tensors):
            return None
        *lead, inner = value(node.args[0]).shape
        is_wide = lead and is_worth_chunking(math.prod(lead) // ranks, inner, value(node).shape[-1])
        return Logits(node, tail) if is_wide else None


def _is_operator(node: Node) -> bool:
    return node.target in (operator.mul, operator.truediv)


def postpone_logits(graph: Graph, ranks: int) -> dict[int, Head]:
    """Where the graph also reads the logits that it returns, return what they are made from in their place."""
    outputs, output, inputs, found = outputs_of(graph), graph.output_node(), graph.find_nodes(op="placeholder"), {}
    for number, node in unshared_outputs(graph).items():
        if not (logits := Logits.at(node, ranks)):
            continue
        (hidden, *weights), chain = logits.linear.args, [logits.linear, *logits.tail]
        weights = [x for x in weights if x is not None]
        readers = {user for x in chain for user in x.users if is_tensor(user)} - set(chain)
        if readers and set(weights) <= set(inputs) and all(value(x).requires_grad for x in chain):
            dtype = value(logits.linear).dtype
            with Builder(graph).before(logits.linear) as build:
                outputs[number] = build.contiguous(build.cast(hidden, dtype))
            steps = [Step(x.target, x.args[1:], dict(x.kwargs)) for x in logits.tail]
            found[number] = Head(list(map(inputs.index, weights)), steps, value(node))
    output.args = (tuple(outputs),)
    return found


def hoist_slices(graph: Graph, ranks: int) -> None:
    """``head(x)[:, :-1]`` becomes ``head(x[:, :-1])``."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        source, key = node.args
        if node.all_input_nodes != [source] or not is_tensor(source) or not (logits := Logits.at(source, ranks)):
            continue
        chain = [logits.linear, *logits.tail]
        parts = key if isinstance(key, tuple) else (key,)
        if any(len(x.users) > 1 for x in chain) or not all(isinstance(x, slice) or x is ... for x in parts):
            continue
        last = parts[-1] if ... in parts or len(parts) == value(source).ndim else ...
        if last not in (..., slice(None)):
            continue
        # The slice becomes contiguous, so what was a copy of it may become a view. Nobody must be able to tell.
        alike = [x for x in downstream(graph, [node]) if is_tensor(x) and same(value(x).numel(), value(node).numel())]
        if not all(is_pristine(x) and graph.output_node() not in x.users for x in alike):
            continue
        with Builder(graph).before(logits.linear) as build:
            logits.linear.update_arg(0, build(operator.getitem, logits.linear.args[0], key))
        node.target, node.args = aten.alias.default, (source,)
