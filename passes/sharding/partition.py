"""Rewrites a graph to one rank's shapes, and inserts the collectives that its placements call for."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.aot import tangents
from cp_compile.compat.sizes import assume, hint
from cp_compile.compat.tensors import library_of
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import SUM, Partial, Placement, can_reshard
from cp_compile.ir.sizes import as_sympy
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import (
    SIZE_QUERIES,
    arguments,
    aten,
    downstream,
    is_tensor,
    packet,
    results_of,
    tensor_operands,
    value,
    view_source,
    with_operands,
)
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.verify import verify_edges, verify_placements


def partition(graph: Graph, job: Job) -> None:
    sharding = job.sharding
    verify_placements(sharding)
    old_operands = {node: tensor_operands(node) for node in graph.nodes}
    rewrite = _Rewrite(graph, sharding)
    for node in list(graph.nodes):
        if node.op in ("call_function", "output"):
            with rewrite.build.before(node):
                rewrite.visit(node)
    # The old nodes stay as the replicated versions of values that are not anchored, where those are read.
    graph.eliminate_dead_code(lambda node: node not in sharding.anchored and node.is_impure())
    verify_edges(graph, sharding, old_operands, rewrite.placed)


def local_node(build: ShardBuilder, node: Node, strategy: OpStrategy, operands: list[Node], rank: int) -> Any:
    if strategy.emit:
        return strategy.emit(build, operands)
    args, kwargs = with_operands(node, operands)
    named, result = arguments(node), strategy.results[0]
    takes_shape = isinstance(named.get("size"), list | tuple) and library_of(node.target) in ("aten", "prims")
    if takes_shape and isinstance(result, Shard):
        args = list(args)
        args[list(named).index("size")] = result.shape(results_of(node)[0].shape, rank)
    return build(node.target, *args, **kwargs)


class _Rewrite:
    def __init__(self, graph: Graph, sharding: Sharding) -> None:
        self.graph, self.sharding, self.build = graph, sharding, ShardBuilder(graph, sharding.group)
        self.group = sharding.group
        self.local: dict[Node, Any] = {}
        self.gradients = downstream(graph, tangents(graph))
        #: Each old tensor in each placement in which it has been made.
        self.placed: dict[tuple[Node, Placement], Node] = {}
        for layout in sharding.layouts:
            _assume_tokens(layout, self.group.rank)

    def visit(self, node: Node) -> None:
        operands, strategy = tensor_operands(node), self.sharding.strategies.get(node)
        if node.target is operator.getitem:
            source, number = node.args
            if results := self.local.get(source):
                self._define(node, results[number] if isinstance(results, list) else self.build.item(results, number))
        elif packet(node) in SIZE_QUERIES and operands[0] in self.local:
            self.build.replace_size(node)
        elif packet(node) is aten._assert_tensor_metadata:
            self.graph.erase_node(node)
        elif strategy and node.target in (ops.to_local, ops.probe):
            local = self.get(operands[0], strategy.operands[0])
            local = self.build.ordered_like(local, value(node))
            node.replace_all_uses_with(local)
            self.gradients.discard(local)  # it may be an old node, but it is a shard
        elif strategy:
            local_operands = list(map(self.get, operands, strategy.operands))
            self._define(node, local_node(self.build, node, strategy, local_operands, self.group.rank))
            if node not in self.sharding.anchored and not all(isinstance(x, Partial) for x in strategy.results):
                node.args, node.kwargs = with_operands(node, [self.get(x, None) for x in operands])
        elif node.op == "output":
            results = {x: self._identical(x) if x in self.gradients else self.get(x, None) for x in operands}
            node.args, _ = with_operands(node, [results[x] for x in operands])
        elif operands:
            replicated = self._replayed if packet(node) is aten.as_strided else lambda x: self.get(x, None)
            node.args, node.kwargs = with_operands(node, list(map(replicated, operands)))

    def _define(self, node: Node, local: Any) -> None:
        self.local[node] = local
        if is_tensor(node):
            placement = self.sharding.placement(node)
            self.placed[node, placement] = local
            if isinstance(placement, Partial) and not all(self._passes_on(user, node) for user in node.users):
                self.get(node, None)  # at once, so that it can share a message with its neighbours

    def _passes_on(self, user: Node, partial: Node) -> bool:
        strategy = self.sharding.strategies.get(user)
        return strategy is not None and list(strategy.operands) == [self.sharding.placement(partial)]

    def get(self, node: Node, wanted: Placement) -> Node:
        """The value of an old node in the placement `wanted`."""
        if self.sharding.placement(node) == wanted:
            return self.local.get(node, node)
        if (node, wanted) not in self.placed:
            self.placed[node, wanted] = self._convert(node, self.sharding.placement(node), wanted)
        return self.placed[node, wanted]

    def _convert(self, node: Node, held: Placement, wanted: Placement) -> Node:
        build, group, anchored = self.build, self.group, self.sharding.is_anchored(node)
        if isinstance(wanted, Partial):
            assert wanted == SUM
            is_first = build.full([], group.rank == 0, value(node), torch.bool)
            return build(aten.where.self, is_first, self.get(node, None), build.full([], 0, value(node)))
        if isinstance(wanted, Shard):
            if anchored and isinstance(held, Shard) and can_reshard(held, wanted):
                return build.collective(ops.reshard, self.local[node], held.encode(), wanted.encode(), group.rank)
            return build.take(self.get(node, None), wanted)
        if isinstance(held, Partial):
            replicated = build.all_reduce(self.local[node], held.op)
        elif anchored and isinstance(held, Shard):
            replicated = build.collective(ops.gather, self.local[node], held.encode())
        else:
            return node
        return build.ordered_like(replicated, value(node))

    def _replayed(self, node: Node) -> Node:
        """The full value as the same view of the same storage, for an op that reads strides."""
        view = node.args[0] if node.target is operator.getitem else node
        if not (getattr(view.target, "is_view", False) and self.sharding.is_anchored(node)):
            return self.get(node, None)
        args, kwargs = with_operands(view, [self._replayed(tensor_operands(view)[0])])
        replayed = self.build(view.target, *args, **kwargs)
        return replayed if view is node else self.build.item(replayed, node.args[1])

    def _identical(self, gradient: Node) -> Node:
        """Rank 0's copy of a gradient that each rank computed in full.

        A GPU's atomics and tuned kernels round differently from rank to rank, and the weights would drift apart.
        """
        source = view_source(gradient)
        can_be_summed = value(gradient).is_floating_point() and value(gradient).layout == torch.strided
        if self.sharding.placement(source) or source.op == "placeholder" or not can_be_summed:
            return self.get(gradient, None)
        return self.build.ordered_like(self.build.all_reduce(self.get(gradient, SUM), "sum"), value(gradient))


def _assume_tokens(layout: Layout, rank: int) -> None:
    """Tell the shape environment what it cannot derive from differences of quotients."""
    size = layout.size(rank)
    if not isinstance(as_sympy(size), int) and hint(size) > 1:
        assume(size > 1)
