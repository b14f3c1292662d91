"""Clears the way for `chunking` in a Dynamo graph: logits that are sliced, or returned beside their loss."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch.nn.functional as F
from torch.fx import Graph, Node

from cp_compile.compat.tensors import is_foreign_subclass, is_torch_function
from cp_compile.ir.convention import LogitsOutput, UnaryOp
from cp_compile.ir.sizes import same
from cp_compile.passes.aliasing import is_pristine, unshared_outputs
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.memory.logits import is_head
from cp_compile.passes.nodes import aten, downstream, is_tensor, name_of, set_output, value

_ELEMENTWISE = ("float", "to", "contiguous", "mul", "div", "truediv", "tanh")


class Logits(NamedTuple):
    """A wide linear layer, and the elementwise ops with constants that follow it."""

    linear: Node
    tail: list[Node]

    @staticmethod
    def at(node: Node, ranks: int) -> Logits | None:
        tail: list[Node] = []
        while name_of(node) in _ELEMENTWISE and len(node.all_input_nodes) == 1 and is_tensor(node.args[0]):
            if not (node.op == "call_method" or is_torch_function(node.target) or _is_operator(node)):
                return None
            tail, node = [node, *tail], node.args[0]
        if node.target is not F.linear:
            return None
        tensors = [*tail, node, *node.all_input_nodes]
        is_ordinary = all(is_tensor(x) and is_pristine(x) and not is_foreign_subclass(value(x)) for x in tensors)
        return Logits(node, tail) if is_ordinary and is_head(node, ranks) else None


def _is_operator(node: Node) -> bool:
    return node.target in (operator.mul, operator.truediv)


def postpone_logits(graph: Graph, job: Job) -> None:
    """Where the graph also reads the logits that it returns, return what they are made from in their place."""
    if job.gathers_outputs:
        return
    inputs = graph.find_nodes(op="placeholder")
    for number, node in unshared_outputs(graph).items():
        if not (logits := Logits.at(node, job.group.size)):
            continue
        (hidden, *weights), chain = logits.linear.args, [logits.linear, *logits.tail]
        weights = [x for x in weights if x is not None]
        readers = {user for x in chain for user in x.users if is_tensor(user)} - set(chain)
        if readers and set(weights) <= set(inputs) and all(value(x).requires_grad for x in chain):
            dtype = value(logits.linear).dtype
            with Builder(graph).before(logits.linear) as build:
                set_output(graph, number, build.contiguous(build.cast(hidden, dtype)))
            tail = [UnaryOp(x.target, x.args[1:], dict(x.kwargs)) for x in logits.tail]
            job.convention.logits[number] = LogitsOutput(list(map(inputs.index, weights)), tail, value(node))


def hoist_slices(graph: Graph, job: Job) -> None:
    """``head(x)[:, :-1]`` becomes ``head(x[:, :-1])``."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        source, key = node.args
        if (
            node.all_input_nodes != [source]
            or not is_tensor(source)
            or not (logits := Logits.at(source, job.group.size))
        ):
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
