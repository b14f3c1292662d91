"""Proves which values are equal for the tokens of one node, and of which gradients only their sum is needed."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.attention.ops import attention
from cp_compile.compat.aot import input_number, tangents
from cp_compile.compat.tensors import library_of
from cp_compile.ir import expr
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.job import Job
from cp_compile.passes.linearity import is_linear
from cp_compile.passes.memory.chunking import drop_shape_readers
from cp_compile.passes.nodes import (
    arguments,
    aten,
    downstream,
    is_random,
    is_tensor,
    packet,
    source_line,
    value,
    view_source,
)
from cp_compile.passes.prefixes import masks
from cp_compile.passes.prefixes.axes import Axes, How, TokenAxes
from cp_compile.passes.prefixes.special import special_strategy
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.passes.sharding.rules import rule_for


class CannotShare(Exception):
    """Its text says why not."""


class TreeInputs(NamedTuple):
    """A packed graph's last inputs. See `PrefixTree`."""

    size: Node
    nodes: Node
    tokens: Node
    ends: Node

    @staticmethod
    def of(graph: Graph) -> TreeInputs:
        upstream = tangents(graph)
        return TreeInputs(*[node for node in graph.find_nodes(op="placeholder") if node not in upstream][-4:])


class Proof:
    """It holds for any tree whose rows agree in the `keys`, and in what their masks read."""

    def __init__(self, graph: Graph, job: Job) -> None:
        drop_shape_readers(graph, graph.nodes)
        self.tree = TreeInputs.of(graph)
        self.axes = TokenAxes(*value(self.tree.nodes).shape)
        self.axes.spread(graph, special_strategy)
        self.gradients = downstream(graph, tangents(graph))
        self._nodes = [node for node in graph.nodes if node in self.axes.strategies]
        self._cheap = _cheap_values(graph, job)
        #: Cheap values that vary by row and token, and that nothing else vouches for.
        self.keys: dict[Node, Axes] = {}
        #: The ops of the forward pass that give equal results for the tokens of a node.
        self.shared: set[Node] = set()
        #: The ops of the backward pass that can run on the sums over those tokens.
        self.summed: set[Node] = set()
        self._share(graph)
        self._sum(graph)

    def _share(self, graph: Graph) -> None:
        """First with every key that could be had, then with those that attention, the products and the loss need."""
        forward = [node for node in self._nodes if node not in self.gradients]
        wanted = (each for node in forward for each in self.axes.wanted(node))
        self.keys = {x: axes for x, axes in wanted if x in self._cheap and axes.can_be_packed}
        self._close(forward)
        for node in graph.nodes:
            if node.target in (attention, ops.pack_rows) and not self._is_shared(node):
                raise CannotShare(self._obstacle(node))
        needed = {node for node in self.shared if rule_for(node).is_costly or packet(node) is aten.gather}
        needed -= {node for node in needed if packet(node) is aten.gather and node in self._cheap}
        needed |= {node for node in self.shared if packet(node) is aten.embedding}
        keys = {}
        for node in filter(needed.__contains__, reversed(forward)):
            for x, axes in self.axes.wanted(node):
                if axes.batch and self._follows(x, axes):
                    needed.add(producer_of(x)[0])
                elif axes.batch:
                    keys[x] = axes
        self.keys = keys
        self._close(forward)

    def _close(self, forward: list[Node]) -> None:
        self.shared = set()
        for node in forward:
            if not self.axes.strategies[node].reduces and self._is_shared(node):
                self.shared.add(node)

    def _is_shared(self, node: Node) -> bool:
        if node not in self.axes.strategies or (node.target is attention and self._fault_of_mask(node)):
            return False
        return all(self.is_available(*each) for each in self.axes.wanted(node))

    def _follows(self, x: Node, axes: Axes) -> bool:
        return producer_of(x)[0] in self.shared and self.axes.held(x).is_like(axes)

    def is_available(self, x: Node, axes: Axes) -> bool:
        """Whether a value of the forward pass is the same for all tokens of a node."""
        return not axes.batch or self._follows(x, axes) or (x in self.keys and self.keys[x].is_like(axes))

    def _fault_of_mask(self, node: Node) -> str | None:
        named = arguments(node)
        spec = Spec.from_text(named["spec"])
        if spec.dropout or spec.listed:
            return "has dropout" if spec.dropout else "chooses its keys"
        ahead, operands = masks.looks_ahead(spec.score), named["operands"]
        if ahead is not expr.FALSE and not expr.loads(ahead) and not any(x.op == "scalar" for x in expr.walk(ahead)):
            return masks.LOOKS_AHEAD
        if not self._cheap.issuperset(operands[number] for number in masks.operands_read(spec.score)):
            return "has a mask or a bias that the model computes for each row"
        squares = [operands[x.value] for x in expr.loads(spec.score) if {expr.Q, expr.KV} <= set(x.args)]
        if any(view_source(x).op != "placeholder" for x in squares):
            return "has a mask or a bias with no formula"
        return None

    def _obstacle(self, node: Node) -> str:
        """Why `node` is not shared."""
        while node in self.axes.strategies:
            if fault := node.target is attention and self._fault_of_mask(node):
                return f"the attention at {source_line(node)} {fault}"
            faulty = [(x, axes) for x, axes in self.axes.wanted(node) if not self.is_available(x, axes)]
            if not faulty:
                break
            x, axes = faulty[0]
            if x.op == "placeholder" or not axes.sequence:
                return f"an input of {source_line(node)} differs by row, or needs a gradient for each"
            is_last, node = not self.axes.held(x).is_like(axes), producer_of(x)[0]
            if is_last:
                break
        if node.target is ops.from_local:
            return "an input comes from a graph that shared nothing"
        fault = "draws random numbers" if is_random(node) else "does not treat each token of each row alone"
        return f"{'the attention' if node.target is attention else node.target} at {source_line(node)} {fault}"

    def _sum(self, graph: Graph) -> None:
        for node in reversed(self._nodes):
            if node in self.gradients and self._takes_sums(node) and all(self._wants_sums(node)):
                self.summed.add(node)
        for node in graph.nodes:
            if node in self.gradients and node.target in (*ATTENTION, ops.unpack_gradient) and node not in self.summed:
                reader = self._reader_of_rows(node)
                raise CannotShare(f"{reader.target} at {source_line(reader)} needs the gradient of each row")

    def _takes_sums(self, node: Node) -> bool:
        strategy, wanted = self.axes.strategies[node], self.axes.wanted(node)
        if strategy.how is How.MARKER:
            return True
        varying = [axes for x, axes in wanted if x in self.gradients]
        is_reduction = not any(axes.batch or axes.sequence for axes in strategy.results)
        if not all(axes.has_both or (is_reduction and not any(axes[:2])) for axes in varying):
            return False
        if not any(axes.has_both for axes in varying) or any(x.batch and not x.sequence for x in strategy.results):
            return False
        # Sorted and padded gradients cannot be summed on the way in.
        if any(
            x in self.gradients and not axes.can_be_packed and axes.batch and not self.axes.held(x).is_like(axes)
            for x, axes in wanted
        ):
            return False
        others = (self.is_available(x, axes) for x, axes in wanted if x not in self.gradients)
        return is_linear(node, self.gradients) and all(others)

    def _readers(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Each result that has rows, with each op that reads it."""
        for x in [node] if is_tensor(node) else node.users:
            if self.axes.held(x).batch:
                yield from ((x, user) for user in x.users)

    def _reads_sum(self, x: Node, reader: Node) -> bool:
        slots = self.axes.wanted(reader) if reader in self.summed else [(x, Axes())]
        return all(axes.is_like(self.axes.held(x)) for operand, axes in slots if operand is x)

    def _wants_sums(self, node: Node) -> Iterator[bool]:
        return (self._reads_sum(*each) for each in self._readers(node))

    def _reader_of_rows(self, node: Node) -> Node:
        while node in self.axes.strategies and self._takes_sums(node):
            found = [reader for x, reader in self._readers(node) if not self._reads_sum(x, reader)]
            if not found:
                break
            node = found[0]
        return node


def _cheap_values(graph: Graph, job: Job) -> set[Node]:
    """Those that can be computed from the inputs ahead of the call, and that need no gradient."""
    cheap: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            number = input_number(node)
            is_cheap = number is not None and not (isinstance(x := job.inputs[number], Tensor) and x.requires_grad)
        else:
            is_atens = node.target is operator.getitem or library_of(node.target) in ("aten", "prims")
            is_pure = is_atens and not (is_random(node) or node.is_impure() or rule_for(node).is_costly)
            is_cheap = node.op == "get_attr" or is_pure or isinstance(value(node), torch.SymInt)
        if is_cheap and cheap.issuperset(node.all_input_nodes):
            cheap.add(node)
    return cheap
