"""Has the host read each mask's data once, as early as the graph allows."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile.attention import ops as attention_ops
from cp_compile.attention.digest import digest
from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.group import Group
from cp_compile.compat.tensors import library_of
from cp_compile.ir.sizes import nominal
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, is_tensor, save, upstream, value

#: A larger operand, such as a dense mask, goes to the host only when a plan must be made.
_MOST_COPIED = 1 << 22
_MOST_SOURCES = 8


def share_digests(graph: Graph, job: Job) -> None:
    """The work that stands between a digest and its first attention keeps the device busy while the host plans."""
    digests: dict[tuple[Node, ...], list[Node]] = {}
    for node in [node for node in graph.nodes if node.target in ATTENTION]:
        named = arguments(node)
        operands = tuple(named["operands"][i] for i in attention_ops.mask_operands(Spec.from_text(named["spec"])))
        if operands and operands not in digests:
            digests[operands] = _digest(graph, operands, node, job.group)
        node.update_arg(list(named).index("digest"), digests.get(operands, []))


def _digest(graph: Graph, operands: Sequence[Node], reader: Node, group: Group) -> list[Node]:
    recipe, sources, sizes = _recipe(operands)
    copied = [nominal(value(x).numel()) <= _MOST_COPIED for x in operands]
    place = _hoist(graph, operands) if recipe else reader
    with Builder(graph).before(place, reader) as build:
        node = build(digest, list(operands), copied, recipe, sources, sizes, group.name, None)
        results = [build.item(node, number) for number in range(1 + len(operands))]
    save(node)
    return results


def _hoist(graph: Graph, operands: Sequence[Node]) -> Node:
    """Move what computes `operands` to the graph's start, and return the node that follows it."""
    nodes, needed = list(graph.nodes), upstream(graph, operands)
    body = nodes[1 + nodes.index(graph.find_nodes(op="placeholder")[-1]) :]
    place = next(node for node in body if node not in needed)
    for node in body[body.index(place) :]:
        if node in needed:
            place.prepend(node)
    return place


def _recipe(operands: Sequence[Node]) -> tuple[str, list[Node], list[Node]]:
    """A name for the pure function that gives `operands`, the inputs that it reads, and its sizes.

    Graphs that build a mask alike get the same name. It is empty if there is no such function of a few inputs.
    """
    numbers: dict[Node, int] = {}
    steps: list[Any] = []
    sources: list[Node] = []
    sizes: list[Node] = []

    def number(node: Node) -> int:
        if node not in numbers:
            if isinstance(value(node), torch.SymInt) and _follows_from_inputs(node):
                sizes.append(node)
                steps.append("size")
            elif node.op == "placeholder" and is_tensor(node) and len(sources) < _MOST_SOURCES:
                sources.append(node)
                steps.append("input")
            elif _is_pure(node) and len(numbers) < 200:
                steps.append((str(node.target), torch.fx.map_arg((node.args, node.kwargs), lambda x: f"%{number(x)}")))
            else:
                raise LookupError
            numbers[node] = len(numbers)
        return numbers[node]

    try:
        results = list(map(number, operands))
    except (LookupError, RecursionError):
        return "", [], []
    return str(fingerprint((steps, results))), sources, sizes


def _follows_from_inputs(size: Node) -> bool:
    return all(x.op == "placeholder" or (not is_tensor(x) and _follows_from_inputs(x)) for x in size.all_input_nodes)


def _is_pure(node: Node) -> bool:
    if isinstance(value(node), torch.SymInt):
        return False
    if node.target is operator.getitem:
        return True
    is_atens = node.op == "call_function" and library_of(node.target) in ("aten", "prims")
    return is_atens and not node.is_impure() and torch.Tag.nondeterministic_seeded not in node.target.tags
