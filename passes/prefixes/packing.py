"""Runs on the tree's nodes what the proof allows, and converts between nodes and rows around that."""

import dataclasses
from typing import Any

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.comm.collectives import reduced_dtype
from cp_compile.compat.tensors import library_of
from cp_compile.ir.spec import Spec
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, aten, results_of, tensor_operands, value, with_operands
from cp_compile.passes.prefixes import masks
from cp_compile.passes.prefixes.analysis import CannotShare, Proof
from cp_compile.passes.prefixes.axes import Axes, How
from cp_compile.passes.prefixes.keys import signature
from cp_compile.passes.prefixes.shapes import by_token, resized, restored
from cp_compile.passes.prefixes.special import counted_keys
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.passes.sharding.rules import rule_for


def pack_prefixes(graph: Graph, job: Job) -> None:
    proof = Proof(graph, job)
    if signature(proof) != job.prefix_keys:
        raise CannotShare("two traces of the graph differ")
    _Packing(graph, proof).run()
    graph.eliminate_dead_code()


def heavy_nodes(graph: Graph, proof: Proof) -> set[Node]:
    """The shared ops whose rows are copied from the nodes. The others are cheaper to compute again."""
    heavy: set[Node] = set()
    for node in filter(proof.shared.__contains__, graph.nodes):
        follows = any(producer_of(x)[0] in heavy for x in tensor_operands(node))
        if follows or rule_for(node).is_costly or node.target is ops.unpack_rows:
            heavy.add(node)
    return heavy


class _Packing:
    """New nodes stand beside the old ones, which stay where rows are needed and cannot be copied."""

    def __init__(self, graph: Graph, proof: Proof) -> None:
        self._graph, self._proof, self._axes, self._build = graph, proof, proof.axes, Builder(graph)
        self._tree, self._heavy = proof.tree, heavy_nodes(graph, proof)
        self._rows, self._length = proof.axes.sizes
        self._size = value(proof.tree.size)
        #: For each old op, the packed one; and each tensor in its other form, once that is made.
        self._new: dict[Node, Node] = {}
        self._packed: dict[tuple[Node, str], Node] = {}
        self._unpacked: dict[Node, Node] = {}
        self._places: list[Node] = []

    def run(self) -> None:
        nodes, (kept, packed) = list(self._graph.nodes), self._demand()
        for node in nodes:
            with self._build.before(node):
                operands = tensor_operands(node)
                if node in packed:
                    self._new[node] = self._emit(node)
                if node in kept and node.op != "placeholder":
                    node.args, node.kwargs = with_operands(node, list(map(self._as_rows, operands)))

    def _runs_packed(self, node: Node) -> bool:
        is_proved = node in self._proof.shared or node in self._proof.summed or node.target is ops.pack_rows
        return is_proved and self._axes.strategies[node].how is not How.UNPACKED

    def _is_replaced(self, x: Node) -> bool:
        """Whether its rows come from the packed op."""
        producer, held = producer_of(x)[0], self._axes.held(x)
        if not self._runs_packed(producer):
            return False
        return producer not in self._proof.shared or (producer in self._heavy and held.can_be_packed)

    def _demand(self) -> tuple[set[Node], set[Node]]:
        """The old ops that stay, and those that need a packed one."""
        kept = {node for node in self._graph.nodes if node.is_impure() and not self._runs_packed(node)}
        packed: set[Node] = set()
        for node in reversed(self._graph.nodes):
            reads = [(x, self._is_replaced(x)) for x in tensor_operands(node) if node in kept]
            for x, axes in self._axes.wanted(node) if node in packed else ():
                reads.append((x, self._has_packed(x, axes) or self._is_replaced(x)))
            if node in packed and self._axes.strategies[node].how is How.GROUPED:
                reads.append((counted_keys(tensor_operands(node)[2]), True))
            for x, is_packed in reads:
                (packed if is_packed else kept).add(producer_of(x)[0])
        return kept, packed

    def _has_packed(self, x: Node, axes: Axes) -> bool:
        return bool(axes.batch) and self._runs_packed(producer_of(x)[0]) and self._axes.held(x).is_like(axes)

    def _result(self, x: Node) -> Node:
        """What the packed op gives for an old tensor."""
        if x not in self._new:
            producer, number = producer_of(x)
            self._new[x] = self._build.item(self._new[producer], number)
        return self._new[x]

    def _place(self, number: int) -> Node:
        """For each node: its row, its column, or its end."""
        if not self._places:
            build, tokens = self._build, self._tree.tokens
            with build.before(next(node for node in self._graph.nodes if node.op != "placeholder"), tokens):
                row = build(aten.div.Tensor_mode, tokens, self._length, rounding_mode="floor")
                self._places = [row, build(aten.remainder.Scalar, tokens, self._length), self._tree.ends]
        return self._places[number]

    def _as_nodes(self, x: Node, axes: Axes) -> Node:
        if not (axes.batch or axes.sequence):
            return self._as_rows(x)
        if self._has_packed(x, axes):
            return self._result(x)
        if (key := (x, repr(axes))) not in self._packed:
            build, matrix = (
                self._build,
                by_token(self._build, self._as_rows(x), axes, self._rows, self._length, value(x)),
            )
            if x in self._proof.gradients:
                matrix = self._added(
                    build.reshape(matrix, [self._rows, self._length, value(matrix).shape[1]]),
                    self._tree.nodes,
                    self._size,
                )
            else:
                matrix = build(aten._unsafe_index.Tensor, matrix, [self._tree.tokens if axes.batch else self._place(1)])
            self._packed[key] = restored(build, matrix, value(x), axes, 1, self._size)
        return self._packed[key]

    def _added(self, rows: Node, index: Node, count: Any) -> Node:
        """`count` rows, each the sum of those that `index` sends there."""
        build, fake = self._build, value(rows)
        wide = reduced_dtype(fake.dtype)
        zeros = build.full([count, fake.shape[-1]], 0, fake, wide)
        return build.cast(build(aten.index_put.default, zeros, [index], build.cast(rows, wide), True), fake.dtype)

    def _as_rows(self, x: Node) -> Node:
        """A sum goes whole to one of its tokens."""
        if not self._is_replaced(x):
            return x
        if x not in self._unpacked:
            build, axes, new = self._build, self._axes.held(x), self._result(x)
            if axes.sequence:
                matrix = by_token(build, new, axes, 1, self._size, value(x))
                if axes.batch:
                    matrix = build(aten._unsafe_index.Tensor, matrix, [self._tree.nodes])
                    matrix = self._only_once(matrix) if x in self._proof.gradients else matrix
                else:
                    matrix = self._added(matrix, self._place(1), self._length)
                new = restored(build, matrix, value(x), axes, self._rows, self._length)
            self._unpacked[x] = build.ordered_like(new, value(x))
        return self._unpacked[x]

    def _only_once(self, rows: Node) -> Node:
        """Zeros for all tokens of a node but one."""
        build, tree = self._build, self._tree
        own = build.reshape(build.iota(self._rows * self._length, value(rows).device), value(tree.nodes).shape)
        is_first = build(aten.eq.Tensor, build(aten._unsafe_index.Tensor, tree.tokens, [tree.nodes]), own)
        return build(aten.where.self, build(aten.unsqueeze.default, is_first, 2), rows, build.full([], 0, value(rows)))

    def _emit(self, node: Node) -> Node:
        build, strategy = self._build, self._axes.strategies[node]
        operands = [self._as_nodes(*each) for each in self._axes.wanted(node)]
        if strategy.how is How.MARKER:
            return operands[0]
        shape = resized(results_of(node)[0], strategy.results[0], 1, self._size)
        if strategy.how is How.RESHAPE:
            return build.reshape(operands[-1], shape)
        if strategy.how is How.GROUPED:
            old = tensor_operands(node)
            borders = self._counted_again(old[2], counted_keys(old[2]))
            operands[:3] = *map(build.ordered_like, operands[:2], map(value, old)), borders
        args, kwargs = with_operands(node, operands)
        named = arguments(node)
        if strategy.how is How.ATTENTION:
            return build(node.target, *self._over_the_tree(dict(zip(named, args))).values())
        if isinstance(named.get("size"), list | tuple) and library_of(node.target) in ("aten", "prims"):
            args = [shape if name == "size" else x for name, x in zip(named, args)]
        return build(node.target, *args, **kwargs)

    def _counted_again(self, borders: Node, keys: Node | None) -> Node:
        if borders not in self._new:
            source = borders.args[0]
            operand = self._result(source) if source is keys else self._counted_again(source, keys)
            self._new[borders] = self._build(borders.target, operand, *borders.args[1:], **borders.kwargs)
        return self._new[borders]

    def _over_the_tree(self, named: dict[str, Any]) -> dict[str, Any]:
        spec, operands = Spec.from_text(named["spec"]), list(named["operands"])
        spec = dataclasses.replace(spec, score=masks.over_the_tree(spec.score, len(operands)))
        return named | {"spec": spec.to_text(), "operands": operands + list(map(self._place, range(3)))}
