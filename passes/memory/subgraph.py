"""Copies the ops on a head's logits into an FX subgraph over matrices with a row for each token. See `ops.by_rows`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from cp_compile.ir.sizes import Size, as_sympy, same, same_shape
from cp_compile.ops.chunked import COUNT, code_of
from cp_compile.passes.memory.logits import (
    BY_INDEX,
    FILLS,
    PRODUCTS,
    REDUCTIONS,
    SAME_ROWS,
    Region,
    is_pointwise,
    transposed,
)
from cp_compile.passes.nodes import arguments, aten, is_tensor, packet, reduced_dims, tensor_operands, value


class Unsupported(Exception):
    """An op mixes rows, or has a symbolic argument."""


class Operand(NamedTuple):
    """A value from outside. With `lead`, it is broadcast to those dimensions, which become the rows."""

    node: Node
    lead: Sequence[Size] | None = None
    has_columns: bool = True


class Subgraph:
    """It computes `exits`. It also computes each of `inner` that they need, and no other narrow value."""

    def __init__(self, region: Region, exits: Sequence[Node], inner: Collection[Node]) -> None:
        self._region, self._inner = region, {*region.wide, *inner}
        self.graph = Graph()
        self._count, self._device = self.graph.placeholder("count"), self.graph.placeholder("device")
        self._written: dict[Node, Node] = {}
        #: What each placeholder stands for.
        self.rows: dict[Node, Operand] = {}
        self.shared: dict[Node, Operand] = {}
        results = list(map(self._result, exits))
        if not self.rows:
            raise Unsupported
        symbolic = {as_sympy(x): x for shape in self._shapes() for x in shape if isinstance(x, torch.SymInt)}
        sizes = [size for formula, size in symbolic.items() if not isinstance(formula, int)]
        self.sizes = {self.graph.placeholder(f"size_{number}"): size for number, size in enumerate(sizes)}
        for placeholder in reversed([*self.sizes, *self.rows, *self.shared]):
            self._device.append(placeholder)
        self.kinds = [kind for kind, *_ in results]
        #: The nodes that it stands for.
        self.nodes = {*self._written, *exits}
        self.graph.output([node for _, *nodes in results for node in nodes])

    @property
    def operands(self) -> list[Node]:
        return [found.node for found in (*self.rows.values(), *self.shared.values())]

    @property
    def code(self) -> list[str]:
        names = {as_sympy(size): sympy.Symbol(str(placeholder)) for placeholder, size in self.sizes.items()}
        shapes = [[names.get(as_sympy(size), as_sympy(size)) for size in shape] for shape in self._shapes()]
        return code_of(self.graph, list(map(str, self.sizes)), shapes)

    def _shapes(self) -> list[Sequence[Size]]:
        rows = [[COUNT, value(x.node).shape[-1] if x.has_columns else 1] for x in self.rows.values()]
        return [*rows, *(value(x.node).shape for x in self.shared.values())]

    def _result(self, node: Node) -> tuple[Any, ...]:
        if packet(node) is aten.mm and (left := transposed(node.args[0])):
            return "product", self._by_rows(left), self._by_rows(node.args[1])
        if packet(node) is aten.sum and (dims := set(reduced_dims(node))) >= set(range(value(node.args[0]).ndim - 1)):
            sums_columns = len(dims) == value(node.args[0]).ndim
            options = {"dtype": self._constant(value(node).dtype)}
            total = [self._by_rows(node.args[0]), [0, 1] if sums_columns else [0]]
            return "sum", self._call(aten.sum.dim_IntList, total, options)
        return "rows", self._value(node)

    def _call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        return self.graph.call_function(op, tuple(args), kwargs)

    def _input(self, found: Operand) -> Node:
        placeholder = self.graph.placeholder(f"input_{len(self.rows) + len(self.shared)}")
        table = self.shared if found.lead is None else self.rows
        table[placeholder] = found
        return placeholder

    def _constant(self, x: Any) -> Any:
        if isinstance(x, torch.device):
            return self._device
        if x is not None and not isinstance(x, bool | int | float | str | torch.dtype | torch.layout):
            raise Unsupported
        return x

    def _by_rows(self, node: Node, lead: Sequence[Size] | None = None, has_columns: bool = True) -> Node:
        """An operand, as a matrix with a row for each entry of the leading dimensions `lead`."""
        own = value(node).shape[: -1 if has_columns else None]
        lead = own if lead is None else lead
        if not same(math.prod(lead), self._region.rows) or (node in self._inner and not same_shape(own, lead)):
            raise Unsupported
        return self._value(node) if node in self._inner else self._input(Operand(node, lead, has_columns))

    def _shared(self, node: Node) -> Node:
        if node in self._inner:
            raise Unsupported
        return self._input(Operand(node))

    def _broadcast(self, x: Any, node: Node) -> Any:
        """An argument of a pointwise op."""
        if not is_tensor(x):
            return self._constant(x)
        shape, has_columns = value(node).shape, node in self._region.wide
        if all(same(size, 1) for size in value(x).shape[: -1 if has_columns else None]) and x not in self._inner:
            return self._flat(x)
        return self._by_rows(x, shape[:-1] if has_columns else shape, has_columns)

    def _flat(self, node: Node) -> Node:
        """A value that is the same for all rows."""
        shared = self._shared(node)
        return self._call(aten.reshape.default, [shared, [-1]], {}) if value(node).ndim else shared

    def _value(self, node: Node) -> Node:
        if node not in self._written:
            self._written[node] = self._write(node)
        return self._written[node]

    def _write(self, node: Node) -> Node:
        op, is_wide = packet(node), node in self._region.wide
        if not is_tensor(node) or node.op != "call_function":
            raise Unsupported
        source = node.args[0] if node.args else None
        kwargs = {
            name: self._constant(x) for name, x in node.kwargs.items() if name not in ("memory_format", "pin_memory")
        }
        if op in SAME_ROWS and node.target is not aten.view.dtype:
            if is_wide and not same(value(source).shape[-1], self._region.width):
                return self._input(Operand(node, value(node).shape[:-1]))
            return self._by_rows(source, has_columns=is_wide)
        if op in FILLS and is_wide:
            size = [self._count, as_sympy(self._region.width)]
            args = [size, self._constant(node.args[1])] if op is aten.full else [self._broadcast(source, node), size]
            return self._call(node.target, args, kwargs)
        if is_pointwise(node):
            return self._call(node.target, [self._broadcast(x, node) for x in node.args], kwargs)
        if op in PRODUCTS and not transposed(node.args[-2]):
            *bias, left, right = node.args
            if any(value(x).ndim != 1 for x in bias):
                raise Unsupported
            left = self._by_rows(left)
            return self._call(node.target, [*map(self._shared, bias), left, self._shared(right)], kwargs)
        if op in REDUCTIONS and source in self._region.wide and reduced_dims(node) == [value(source).ndim - 1]:
            dim = 1 if op in (aten.argmax, aten.argmin) else [1]
            return self._call(node.target, [self._by_rows(source), dim, True], kwargs)
        if op in BY_INDEX and arguments(node)["dim"] in (-1, value(node).ndim - 1):
            if not all(same_shape(value(x).shape[:-1], value(node).shape[:-1]) for x in tensor_operands(node)):
                raise Unsupported
            first, _, *rest = (self._by_rows(x) if is_tensor(x) else self._constant(x) for x in node.args)
            return self._call(node.target, [first, 1, *rest], kwargs)
        raise Unsupported
