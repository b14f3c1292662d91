"""Reads and writes at computed positions along the sequence: token routing, rolls and pooling.

The indices are integers, which every rank has whole. The activations move only where they are needed.
These rules come last, once the rest of the graph has said how it wants their results.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from cp_compile import ops
from cp_compile.layout import Shard
from cp_compile.passes.factors import SUM, Axes, Placement, Split
from cp_compile.passes.lifter import index_dims
from cp_compile.passes.nodes import arguments, aten, packet, same, same_shape, value
from cp_compile.passes.shard_builder import ShardBuilder, Sorted

_READS = (aten.index, aten._unsafe_index)
_WRITES = (aten.index_put, aten._unsafe_index_put)


def _sort_order(index: Node) -> tuple[Node | None, int]:
    """``(order, k)`` if `index` is ``order // k`` for the order of a sorted vector."""
    copies = 1
    if packet(index) is aten.floor_divide or (packet(index) is aten.div and index.kwargs.get("rounding_mode")):
        index, copies = index.args
    is_order = index.target is operator.getitem and index.args[1] == 1 and packet(index.args[0]) is aten.sort
    return (index, copies) if is_order and value(index).ndim == 1 and isinstance(copies, int) else (None, 1)


class Lookup:
    """``self[indices]``, or an assignment to it."""

    def __init__(self, node: Node, axes: Axes) -> None:
        self.node, self.axes, self.named = node, axes, arguments(node)
        self.table = value(self.named["self"])
        self.dims = [dim for dim, index in enumerate(self.named["indices"]) if index is not None]
        self.span, _ = index_dims(self.named["indices"], self.table.ndim)
        self.index_shape = torch.broadcast_shapes(*(value(self.named["indices"][dim]).shape for dim in self.dims))

    @staticmethod
    def of(node: Node, axes: Axes) -> Lookup | None:
        if packet(node) not in (*_READS, *_WRITES):
            return None
        is_masked = any(x is not None and value(x).dtype in (torch.bool, torch.uint8) for x in node.args[1])
        return None if is_masked else Lookup(node, axes)

    def split(self, table: Placement, values: Placement, wanted: Placement) -> Split | None:
        """Given how the table and the values are anchored, and how the result is wanted."""
        table, values, wanted = (x if isinstance(x, Shard) else None for x in (table, values, wanted))
        if self.axes.sorts_locally and (split := self._within_rank(table, values, wanted)):
            return split
        if any(isinstance(x, Sorted) for x in (table, values, wanted)):
            return None
        if packet(self.node) in _READS:
            if not table or table.dim not in self.dims:
                return None
            result = wanted if wanted and wanted.dim in self.span else self._spread(self.index_shape, self.span.start)
            return self._pull(table, result) if result and len(self.dims) == 1 else self._read_own(table)
        accumulates, written = self.named["accumulate"], value(self.named["values"]).shape
        table = (
            table
            or wanted
            or (self._spread([self.table.shape[self.dims[0]]], self.dims[0]) if values and not accumulates else None)
        )
        if not table or table.dim not in self.dims:
            return None
        full = [*self.table.shape[: table.dim], *self.index_shape, *self.table.shape[table.dim + 1 :]]
        if values and len(self.dims) == 1 and values.dim in self.span and same_shape(written, full):
            return self._push(table, values)
        return None if values else self._write_own(table)

    def _within_rank(self, table: Shard | None, values: Shard | None, wanted: Shard | None) -> Split | None:
        """``x[order // k]``, for the `order` of a sort, takes each token k times. So each rank can take its own."""
        order, copies = _sort_order(self.named["indices"][self.dims[0]])
        dim, is_read = self.dims[0], packet(self.node) in _READS
        if len(self.dims) > 1 or order is None or not same(self.index_shape[0], self.table.shape[dim] * copies):
            return None
        if not is_read and isinstance(values, Sorted):
            table = Shard(dim, values.layout, values.outer) if copies == 1 else table or wanted
        if table is None or isinstance(table, Sorted) or table.dim != dim:
            return None
        rows = Sorted(dim, table.layout.scaled(copies), table.outer, order)
        if (wanted or rows) != rows if is_read else values != rows:
            return None

        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            indices = [None] * dim + [
                build(aten.div.Tensor_mode, build.local_order(rows), copies, rounding_mode="floor")
            ]
            if is_read:
                return build(aten.index.Tensor, operands[0], indices)
            return build(aten.index_put.default, operands[0], indices, operands[2], self.named["accumulate"])

        if is_read:
            return Split([table, None], [rows], emit)
        return (
            Split([table, None, rows], [table], emit) if value(self.named["values"]).ndim == self.table.ndim else None
        )

    def _spread(self, shape: Any, offset: int) -> Shard | None:
        long = [dim for dim, size in enumerate(shape) if self.axes.is_long(size)]
        return Shard(offset + long[-1], self.axes.zigzag(shape[long[-1]])) if long else None

    def _shuffle(self, build: ShardBuilder, index: Node, table: Shard, entries: Shard) -> tuple[Any, ...]:
        dim = entries.dim - self.span.start
        before, after = math.prod(self.index_shape[:dim]), math.prod(self.index_shape[dim + 1 :])
        flat = Shard(0, entries.layout.scaled(after), before * entries.outer)
        return build.reshape(index, [math.prod(self.index_shape)]), table.encode(), flat.encode(), False

    def _pull(self, table: Shard, result: Shard) -> Split:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            x, index = operands
            rows = build.collective(ops.pull, x, *self._shuffle(build, index, table, result), build.group.rank)
            return build.reshape(rows, result.shape(value(self.node).shape, build.group.rank))

        return Split([table, None], [result], emit, communicates=True)

    def _push(self, table: Shard, values: Shard) -> Split:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            base, index, x = operands
            shape, span = value(x).shape, self.span
            rows = build.reshape(
                x, [*shape[: span.start], math.prod(shape[span.start : span.stop]), *shape[span.stop :]]
            )
            shuffle = self._shuffle(build, index, table, values)
            return build.collective(
                ops.push, base, build.cast(rows, self.table.dtype), *shuffle, self.named["accumulate"]
            )

        return Split([table, None, values], [table], emit, communicates=True)

    def _redirected(
        self, build: ShardBuilder, table: Shard, x: Node, indices: list[Node]
    ) -> tuple[Node, list[Node | None]]:
        """The shard with one more entry, of zeros, and indices that send other ranks' positions there."""
        size, positions = value(x).shape[table.dim], build.positions(table, self.table.device)
        rows = build.full([self.table.shape[table.dim]], size, value(positions))
        rows = build(aten.index_put.default, rows, [positions], build.iota(size, self.table.device))
        local: list[Node | None] = [None] * len(self.named["indices"])
        for dim, index in zip(self.dims, indices):
            local[dim] = build(aten.index.Tensor, rows, [index]) if dim == table.dim else index
        return build(aten.constant_pad_nd.default, x, [0, 0] * (self.table.ndim - 1 - table.dim) + [0, 1], 0), local

    def _read_own(self, table: Shard) -> Split:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            return build(aten.index.Tensor, *self._redirected(build, table, operands[0], operands[1:]))

        return Split([table, *[None] * len(self.dims)], [SUM], emit)

    def _write_own(self, table: Shard) -> Split:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            x, *indices, values = operands
            padded = build(
                aten.index_put.default, *self._redirected(build, table, x, indices), values, self.named["accumulate"]
            )
            return build.contiguous(build(aten.slice.Tensor, padded, table.dim, 0, value(x).shape[table.dim]))

        return Split([table, *[None] * len(self.dims), None], [table], emit)
