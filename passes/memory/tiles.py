"""Copies token-wise ops into a subgraph over a tile of tokens, and calls it through `ops.by_rows`.

A tile is to its ops what a shard is to a rank, so their sharding strategies say where each tensor has its tokens.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.sizes import with_formula
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Placement
from cp_compile.ir.sizes import Size, as_sympy, dim_order, exact_quotient, inverse_order
from cp_compile.ops.chunked import COUNT, code_of
from cp_compile.passes.builder import Builder
from cp_compile.passes.memory.logits import transposed
from cp_compile.passes.nodes import arguments, aten, packet, prims, value, with_operands
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import Sharding, producer_of
from cp_compile.passes.sharding.rules.sorted_tokens import Sorted
from cp_compile.passes.sharding.tokenwise import only_reshapes


def growth(shard: Shard, tokens: Layout) -> Size:
    """How many neighbouring entries along the dimension each token has. None if they are not alike."""
    factor = exact_quotient(shard.layout.length, tokens.length)
    return factor if factor is not None and shard.layout == tokens.scaled(factor) else None


class _Writer(ShardBuilder):
    """Appends to a subgraph, which has no fake values. It stands in for the builder that a strategy emits with."""

    def __init__(self) -> None:
        self.graph, self.shared = Graph(), {}

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self.graph.call_function(op, args, kwargs)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        return self(aten.reshape.default, x, list(shape))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return self(prims.convert_element_type.default, x, dtype)

    def ordered_like(self, x: Node, model: Tensor) -> Node:
        order = dim_order(model)
        return self(aten.permute.default, self.contiguous(self(aten.permute.default, x, order)), inverse_order(order))


class TileGraph:
    """It computes those of `nodes` that its exits need, and `fetch` gives it any other value.

    A tensor with tokens comes and goes as a view ``(before, tokens, after)`` of its memory.
    """

    def __init__(
        self,
        sharding: Sharding,
        tokens: Layout,
        nodes: Collection[Node],
        build: Builder,
        fetch: Callable[[Node], Node] = lambda x: x,
    ) -> None:
        self._sharding, self._tokens, self._nodes, self._build, self._fetch = sharding, tokens, nodes, build, fetch
        self._write = _Writer()
        self._count, self._device = map(self._write.graph.placeholder, ("count", "device"))
        #: For each placeholder, what is passed.
        self._sizes: dict[Node, Size] = {}
        self._rows: dict[Node, Node] = {}
        self._shared: dict[Node, Node] = {}
        self._copies: dict[Any, Any] = {}

    def call(self, exits: Sequence[Node], fewest: int, most: Size, fuses: bool) -> tuple[Node, list[Node]]:
        """The op, and what takes the place of each exit."""
        build, results = self._build, list(map(self._result, exits))
        self._write.graph.output([node for _, *nodes in results for node in nodes])
        rows, shared = list(self._rows.values()), list(self._shared.values())
        shapes = [[self._formula(value(x).shape[0]), COUNT, self._formula(value(x).shape[2])] for x in rows]
        shapes += [list(map(self._formula, value(x).shape)) for x in shared]
        for placeholder in reversed([*self._sizes, *self._rows, *self._shared]):
            self._device.append(placeholder)
        code, sizes = code_of(self._write.graph, list(map(str, self._sizes)), shapes), list(self._sizes.values())
        kinds = [kind for kind, *_ in results]
        node = build(ops.by_rows, rows, shared, [], code, kinds, sizes, fewest, most, fuses, "", None)
        return node, [self._restored(build.item(node, number), x) for number, x in enumerate(exits)]

    def _result(self, node: Node) -> tuple[Any, ...]:
        write, shard = self._write, self._sharding.placement(node)
        if isinstance(shard, Shard):
            order, before, after = self._factors(value(node), shard)
            in_memory = write(aten.permute.default, self._value(node), order)
            return "rows", write.reshape(in_memory, [self._size(before), self._count, self._size(after)])
        if packet(node) is aten.mm and transposed(node.args[0]):
            left, right = (self._operand(*each) for each in self._sharding.operand_placements(node))
            return "product", write(aten.permute.default, left, [1, 0]), right
        return "sum", self._value(node)

    def _restored(self, result: Node, node: Node) -> Node:
        fake = value(node)
        if not isinstance(self._sharding.placement(node), Shard):
            return self._build.ordered_like(result, fake)
        order = dim_order(fake)
        in_memory = self._build.reshape(result, [fake.shape[dim] for dim in order])
        return self._build(aten.permute.default, in_memory, inverse_order(order))

    def _factors(self, fake: Tensor, shard: Shard) -> tuple[list[int], Size, Size]:
        """The order of the dimensions in memory, and how many entries lie outside and inside the tokens there."""
        order = dim_order(fake)
        shape, place = [fake.shape[dim] for dim in order], order.index(shard.dim)
        before, after = math.prod(shape[:place]), math.prod(shape[place + 1 :])
        return order, before * shard.outer, after * growth(shard, self._tokens)

    def _input(self, table: dict[Node, Any], passed: Any) -> Node:
        placeholder = self._write.graph.placeholder(f"input_{len(self._sizes) + len(self._rows) + len(self._shared)}")
        table[placeholder] = passed
        return placeholder

    def _terms(self, size: Size) -> list[Any]:
        """The factors of a size, as numbers and placeholders."""
        terms: list[Any] = []
        for factor in sympy.Mul.make_args(sympy.sympify(as_sympy(size))):
            if not (factor.is_Integer or factor in self._copies):
                self._copies[factor] = self._input(self._sizes, with_formula(size, factor))
            terms.append(int(factor) if factor.is_Integer else self._copies[factor])
        return terms

    def _formula(self, size: Size) -> sympy.Expr:
        return sympy.Mul(*(x if isinstance(x, int) else sympy.Symbol(str(x)) for x in self._terms(size)))

    def _size(self, size: Size) -> Any:
        product, *rest = self._terms(size)
        for term in rest:
            product = self._write(operator.mul, product, term)
        return product

    def _argument(self, x: Any) -> Any:
        if isinstance(x, Node) and x.graph is not self._write.graph:
            return self._size(value(x))
        return self._device if isinstance(x, torch.device) else x

    def _shape(self, fake: Tensor, shard: Shard) -> list[Any]:
        of_one_token = list(fake.shape)
        of_one_token[shard.dim] = shard.outer * growth(shard, self._tokens)
        shape = list(map(self._size, of_one_token))
        shape[shard.dim] = self._write(operator.mul, shape[shard.dim], self._count)
        return shape

    def _operand(self, x: Node, wanted: Placement) -> Node:
        if isinstance(wanted, Shard) and producer_of(x)[0] in self._nodes and self._sharding.placement(x) == wanted:
            return self._value(x)
        if (x, wanted) not in self._copies:
            self._copies[x, wanted] = self._passed(x, wanted)
        return self._copies[x, wanted]

    def _passed(self, x: Node, wanted: Placement) -> Node:
        if not isinstance(wanted, Shard):
            return self._input(self._shared, self._fetch(x))
        if not isinstance(wanted, Sorted):
            return self._tile_of(self._fetch(x), wanted)
        indices = [None] * wanted.dim + [wanted.build_positions(self._write)]
        return self._write(aten.index.Tensor, self._operand(x, None), indices)

    def _tile_of(self, x: Node, shard: Shard) -> Node:
        build, write = self._build, self._write
        order, before, after = self._factors(value(x), shard)
        stack = build.reshape(build(aten.permute.default, x, order), [before, self._tokens.length, after])
        shape = self._shape(value(x), shard)
        in_memory = write.reshape(self._input(self._rows, stack), [shape[dim] for dim in order])
        return write(aten.permute.default, in_memory, inverse_order(order))

    def _value(self, node: Node) -> Node:
        if node not in self._copies:
            is_item = node.target is operator.getitem
            self._copies[node] = (
                self._write.item(self._value(node.args[0]), node.args[1]) if is_item else self._copy(node)
            )
        return self._copies[node]

    def _sort_tile(self, shard: Sorted) -> None:
        """A tile sorts its own tokens, as a rank does."""
        if shard.at(0) not in self._write.shared:
            destinations = shard.destinations(self._build, self._fetch(shard.order))
            self._write.shared[shard.at(0)] = self._write(
                aten.sort.default, self._tile_of(destinations, shard.unsorted)
            )

    def _copy(self, node: Node) -> Node:
        strategy = self._sharding.strategies[node]
        for each in strategy.shards:
            if isinstance(each, Sorted):
                self._sort_tile(each)
        operands, shard = self._sharding.operand_placements(node), strategy.results[0]
        if strategy.emit and only_reshapes(node):
            assert isinstance(shard, Shard)
            return self._write.reshape(self._operand(*operands[-1]), self._shape(value(node), shard))
        local = [self._operand(*each) for each in operands]
        if strategy.emit:
            return strategy.emit(self._write, local)
        args, kwargs = with_operands(node, local)
        if isinstance(shard, Shard) and isinstance(arguments(node).get("size"), list | tuple):
            args = [self._shape(value(node), shard) if name == "size" else x for name, x in zip(arguments(node), args)]
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self._argument)
        return self._write(node.target, *args, **kwargs)
