"""Finds the ops that make the scores of a top-k, and copies them into a subgraph over a tile of queries."""

import math
import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Placement, is_ordered_shard
from cp_compile.ir.sizes import Size, as_sympy, exact_quotient, nominal
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import RESHAPES, arguments, aten, downstream, packet, results_of, value, with_operands
from cp_compile.passes.sharding.decisions import Sharding
from cp_compile.passes.sharding.rule import Offer, answer
from cp_compile.passes.sharding.rules import rule_for


class Tiles:
    """The ops ahead of a top-k that make squares. The rules say where each has its queries."""

    def __init__(self, selection: Node) -> None:
        self.selection, scores = selection, value(selection.args[0])
        self.length = scores.shape[-2]
        self._layout = Layout.contiguous(self.length, 2)
        self.sharding = Sharding(Group("", 0, 2), layouts={self._layout: None})
        square = nominal(self.length * scores.shape[-1])
        pending = [(selection, Shard(scores.ndim - 2, self._layout))]
        for node, shard in pending:
            if node not in self.sharding.strategies and self._adopt(node, shard) and not self._is_first(node):
                large = (x for x in self.sharding.operand_placements(node) if nominal(value(x[0]).numel()) >= square)
                pending += [(x, wanted) for x, wanted in large if isinstance(wanted, Shard)]

    def _adopt(self, node: Node, shard: Shard) -> bool:
        strategy = answer(rule_for(node), node, Offer(shard, 0, is_result=True), self.sharding)
        if not strategy or node.target is aten.view.dtype or strategy.communicates or strategy.results[0] != shard:
            return False
        if (strategy.emit and packet(node) not in RESHAPES) or not all(map(self.growth, strategy.shards)):
            return False
        self.sharding.strategies[node] = strategy
        return True

    def growth(self, shard: Shard) -> Size:
        """How many neighbouring entries along the dimension each query has. None if they are not alike."""
        growth = exact_quotient(shard.layout.length, self.length)
        return growth if growth is not None and shard.layout == self._layout.scaled(growth) else None

    def _is_first(self, node: Node) -> bool:
        """Whether it is a product of the queries with something that they all share."""
        return rule_for(node).is_costly and not all(self.sharding.strategies[node].operands)

    def compares(self, activations: set[Node]) -> bool:
        """Whether the queries meet keys, rather than weights, and nothing but the top-k needs the scores."""
        inside = self.sharding.strategies.keys()
        products = [node for node in inside if self._is_first(node)]
        shared = [x for node in products for x, wanted in self.sharding.operand_placements(node) if not wanted]
        scores = downstream(self.selection.graph, products) & inside - {self.selection}
        readers = {user for node in scores for user in node.users if rule_for(user).reads_values}
        return not activations.isdisjoint(shared) and readers <= inside


class TileGraph:
    """The subgraph for `ops.by_rows`. Each input with queries is a matrix that has a row for each."""

    def __init__(self, tiles: Tiles, build: Builder) -> None:
        self._tiles, self._build, self._graph = tiles, build, Graph()
        self._count, self._device = self._graph.placeholder("count"), self._graph.placeholder("device")
        #: For each placeholder, what is passed.
        self.rows: dict[Node, Node] = {}
        self.shared: dict[Node, Node] = {}
        self._copies: dict[Any, Any] = {}

    def code(self, selection: Node) -> list[str]:
        call, results = self._node(selection), []
        for number, fake in enumerate(results_of(selection)):
            moved = self._call(aten.movedim.int, self._call(operator.getitem, call, number), fake.ndim - 2, 0)
            results.append(self._call(aten.flatten.using_ints, self._call(aten.unsqueeze.default, moved, -1), 1))
        self._graph.output(results)
        for placeholder in reversed([*self.rows, *self.shared]):
            self._device.append(placeholder)
        return self._graph.python_code("self").src.strip().splitlines()

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(op, args, kwargs)

    def _input(self, table: dict[Node, Node], x: Node) -> Node:
        placeholder = self._graph.placeholder(f"input_{len(self.rows) + len(self.shared)}")
        table[placeholder] = x
        return placeholder

    def _argument(self, x: Any) -> Any:
        """A symbolic size travels as that of an empty tensor."""
        x = value(x) if isinstance(x, Node) and x.graph is not self._graph else x
        if not isinstance(as_sympy(x), sympy.Expr):
            return self._device if isinstance(x, torch.device) else as_sympy(x)
        if as_sympy(x) not in self._copies:
            empty = self._build(aten.empty.memory_format, [x, 0], device=value(self._tiles.selection)[0].device)
            self._copies[as_sympy(x)] = self._call(aten.sym_size.int, self._input(self.shared, empty), 0)
        return self._copies[as_sympy(x)]

    def _shape(self, fake: torch.Tensor, shard: Shard) -> list[Any]:
        of_one_query = list(fake.shape)
        of_one_query[shard.dim] = shard.outer * self._tiles.growth(shard)
        shape = list(map(self._argument, of_one_query))
        shape[shard.dim] = self._call(operator.mul, shape[shard.dim], self._count)
        return shape

    def _operand(self, x: Node, shard: Placement) -> Node:
        if (x, shard) not in self._copies:
            if not is_ordered_shard(shard):
                self._copies[x, shard] = self._input(self.shared, x)
            elif self._tiles.sharding.placement(x) == shard:
                self._copies[x, shard] = self._node(x)
            else:
                self._copies[x, shard] = self._by_rows(x, shard)
        return self._copies[x, shard]

    def _by_rows(self, x: Node, shard: Shard) -> Node:
        build, length, shape = self._build, self._tiles.length, value(x).shape
        before = math.prod(shape[: shard.dim]) * shard.outer
        after = math.prod(shape[shard.dim + 1 :]) * self._tiles.growth(shard)
        by_query = build(aten.permute.default, build.reshape(x, [before, length, after]), [1, 0, 2])
        rows = self._input(self.rows, build.reshape(by_query, [length, before * after]))
        tile = self._call(aten.reshape.default, rows, [self._count, self._argument(before), self._argument(after)])
        restored = self._call(aten.permute.default, tile, [1, 0, 2])
        return self._call(aten.reshape.default, restored, self._shape(value(x), shard))

    def _node(self, node: Node) -> Node:
        sharding = self._tiles.sharding
        operands = [self._operand(*each) for each in sharding.operand_placements(node)]
        shard: Any = sharding.placement(node)
        if packet(node) in RESHAPES:
            return self._call(aten.reshape.default, operands[0], self._shape(value(node), shard))
        args, kwargs = with_operands(node, operands)
        names = [name if isinstance(x, list | tuple) else None for name, x in arguments(node).items()]
        args = [self._shape(value(node), shard) if name == "size" else x for name, x in zip(names, args)]
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self._argument)
        return self._call(node.target, *args, **kwargs)
