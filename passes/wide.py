"""Finds the values as wide as a vocabulary, and writes the ops on them as a program over rows."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cp_compile.layout import Size, formula
from cp_compile.passes.nodes import arguments, aten, is_tensor, packet, prims, same, same_shape, tensor_operands, value
from cp_compile.passes.rules import RESHAPES, reduced_dims

#: Logits are chunked from this width on, if a rank would hold this many of them or the length is symbolic.
NARROWEST, FEWEST = 8192, 1 << 24

PRODUCTS = (aten.mm, aten.addmm)
SAME_ROWS = (*RESHAPES, aten.alias, aten.clone, aten.detach)
_FILLS = (aten.full, aten.expand)
_BY_INDEX = (aten.gather, aten.scatter, aten.scatter_add)
REDUCTIONS = (aten.sum, aten.amax, aten.amin, aten.argmax, aten.argmin)


class Unsupported(Exception):
    """An op mixes rows, or has no text."""


def is_worth_chunking(rows: Size, inner: Size, width: Size) -> bool:
    rows, inner, width = map(formula, (rows, inner, width))
    if not (isinstance(inner, int) and isinstance(width, int)) or width < max(NARROWEST, 2 * inner):
        return False
    return not isinstance(rows, int) or rows * width >= FEWEST


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pure or packet(node) is prims.convert_element_type


def _transposed(node: Node) -> Node | None:
    is_transposition = packet(node) is aten.permute and [dim % 2 for dim in node.args[1]] == [1, 0]
    return node.args[0] if is_transposition and value(node).ndim == 2 else None


class Region:
    """The values that follow from one product and have its shape, up to a reshaping of the rows.

    Each exit reads one and gives something narrow. The region grows by ops, never by sizes alone.
    """

    def __init__(self, seed: Node) -> None:
        self.rows, self.width = value(seed).shape
        self.inner = value(seed.args[-1]).shape[0]
        self.wide, pending = {seed}, [seed]
        for node in pending:
            sources = [] if packet(node) in PRODUCTS else tensor_operands(node)
            users = [user for user in node.users if packet(user) not in PRODUCTS]
            found = [x for x in dict.fromkeys((*sources, *users)) if x not in self.wide and self._is_wide(x)]
            self.wide.update(found)
            pending += found
        readers = {user for node in self.wide for user in node.users} - self.wide
        self.exits = sorted({x for user in readers for x in (user.users if _transposed(user) else [user])})

    def _is_wide(self, node: Node) -> bool:
        if not is_tensor(node) or value(node).ndim < 2 or node.target is aten.view.dtype:
            return False
        *lead, last = value(node).shape
        is_known = _is_pointwise(node) or packet(node) in (*PRODUCTS, *SAME_ROWS, *_FILLS, *_BY_INDEX[1:])
        return is_known and same(last, self.width) and same(math.prod(lead), self.rows)


class Input(NamedTuple):
    """A value from outside. With `lead`, it is broadcast to those dimensions, which become the rows."""

    node: Node
    lead: Sequence[Size] | None = None
    has_columns: bool = True


class Writer:
    """The program that computes `exits`. It also computes each of `inner` that they need, and no other narrow value."""

    def __init__(self, region: Region, exits: Sequence[Node], inner: Collection[Node]) -> None:
        self._region, self._inner = region, {*region.wide, *inner}
        self._steps: list[Any] = []
        self._written: dict[Node, Any] = {}
        self.rows: list[Input] = []
        self.shared: list[Input] = []
        results = list(map(self._result, exits))
        if not self.rows:
            raise Unsupported
        offsets = {"row": 0, "shared": len(self.rows), "step": len(self.rows) + len(self.shared)}

        def number(x: _Reference) -> int:
            return offsets[x.kind] + x.number

        numbered = [[kind, *map(number, references)] for kind, *references in results]
        self.text = json.dumps(
            [self._steps, numbered, formula(region.width), formula(region.inner)],
            default=lambda x: {"value": number(x)},
        )

    def _result(self, node: Node) -> tuple[Any, ...]:
        if packet(node) is aten.mm and (left := _transposed(node.args[0])):
            return "product", self._by_rows(left), self._by_rows(node.args[1])
        if packet(node) is aten.sum and (dims := set(reduced_dims(node))) >= set(range(value(node.args[0]).ndim - 1)):
            sums_columns = len(dims) == value(node.args[0]).ndim
            options = {"dtype": _constant(value(node).dtype)}
            total = [self._by_rows(node.args[0]), [0, 1] if sums_columns else [0]]
            return "sum", self._step(aten.sum.dim_IntList, total, options)
        return "rows", self._value(node)

    def _step(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Reference:
        self._steps.append([str(op), args, kwargs])
        return _Reference("step", len(self._steps) - 1)

    def _input(self, found: Input) -> _Reference:
        kind, known = ("shared", self.shared) if found.lead is None else ("row", self.rows)
        known.append(found)
        return _Reference(kind, len(known) - 1)

    def _by_rows(self, node: Node, lead: Sequence[Size] | None = None, has_columns: bool = True) -> _Reference:
        """An operand, as a matrix with a row for each entry of the leading dimensions `lead`."""
        own = value(node).shape[: -1 if has_columns else None]
        lead = own if lead is None else lead
        if not same(math.prod(lead), self._region.rows) or (node in self._inner and not same_shape(own, lead)):
            raise Unsupported
        return self._value(node) if node in self._inner else self._input(Input(node, lead, has_columns))

    def _shared(self, node: Node) -> _Reference:
        if node in self._inner:
            raise Unsupported
        return self._input(Input(node))

    def _broadcast(self, x: Any, node: Node) -> Any:
        """An argument of a pointwise op."""
        if not is_tensor(x):
            return _constant(x)
        shape, has_columns = value(node).shape, node in self._region.wide
        if all(same(size, 1) for size in value(x).shape[: -1 if has_columns else None]) and x not in self._inner:
            return self._flat(x)
        return self._by_rows(x, shape[:-1] if has_columns else shape, has_columns)

    def _flat(self, node: Node) -> _Reference:
        """A value that is the same for all rows."""
        shared = self._shared(node)
        return self._step(aten.reshape.default, [shared, [-1]], {}) if value(node).ndim else shared

    def _value(self, node: Node) -> _Reference:
        if node not in self._written:
            self._written[node] = self._write(node)
        return self._written[node]

    def _write(self, node: Node) -> _Reference:
        op, is_wide = packet(node), node in self._region.wide
        if not is_tensor(node) or node.op != "call_function":
            raise Unsupported
        source = node.args[0] if node.args else None
        kwargs = {name: _constant(x) for name, x in node.kwargs.items() if name not in ("memory_format", "pin_memory")}
        if op in SAME_ROWS and node.target is not aten.view.dtype:
            if is_wide and not same(value(source).shape[-1], self._region.width):
                return self._input(Input(node, value(node).shape[:-1]))
            return self._by_rows(source, has_columns=is_wide)
        if op in _FILLS and is_wide:
            size = {"size": None}
            args = [size, _constant(node.args[1])] if op is aten.full else [self._broadcast(source, node), size]
            return self._step(node.target, args, kwargs)
        if _is_pointwise(node):
            return self._step(node.target, [self._broadcast(x, node) for x in node.args], kwargs)
        if op in PRODUCTS and not _transposed(node.args[-2]):
            *bias, left, right = node.args
            if any(value(x).ndim != 1 for x in bias):
                raise Unsupported
            left = self._by_rows(left)
            return self._step(node.target, [*map(self._shared, bias), left, self._shared(right)], kwargs)
        if op in REDUCTIONS and source in self._region.wide and reduced_dims(node) == [value(source).ndim - 1]:
            dim = 1 if op in (aten.argmax, aten.argmin) else [1]
            return self._step(node.target, [self._by_rows(source), dim, True], kwargs)
        if op in _BY_INDEX and arguments(node)["dim"] in (-1, value(node).ndim - 1):
            if not all(same_shape(value(x).shape[:-1], value(node).shape[:-1]) for x in tensor_operands(node)):
                raise Unsupported
            first, _, *rest = (self._by_rows(x) if is_tensor(x) else _constant(x) for x in node.args)
            return self._step(node.target, [first, 1, *rest], kwargs)
        raise Unsupported


class _Reference:
    def __init__(self, kind: str, number: int) -> None:
        self.kind, self.number = kind, number


def _constant(x: Any) -> Any:
    if isinstance(x, torch.dtype | torch.layout):
        return {"torch": str(x).removeprefix("torch.")}
    if isinstance(x, torch.device):
        return {"device": None}
    if x is not None and not isinstance(x, bool | int | float | str):
        raise Unsupported
    return x
