"""Reads and writes at computed positions along the sequence: token routing, rolls and pooling.

The indices are integers, which every rank has in full. The activations move only where they are needed.
These rules come last, once the rest of the graph has said how it wants their results.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from cp_compile import ops
from cp_compile.compat.inductor import select_decomp_table
from cp_compile.compat.sizes import hint
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import SUM
from cp_compile.ir.sizes import Size, same_shape
from cp_compile.passes.nodes import arguments, aten, index_dims, packet, size_in_bytes, tensor_operands, value
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import Offer, declare, rule
from cp_compile.passes.sharding.rules.indexing import has_mask, unindexed_dims
from cp_compile.passes.sharding.rules.sorted_tokens import within_rank

_LOOK_UPS = (aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put)
_MANY_TIMES = 8


class Lookup:
    """``self[indices]``, or an assignment to it."""

    def __init__(self, node: Node, sharding: Sharding) -> None:
        self.node, self.sharding, self.named = node, sharding, arguments(node)
        self.table = value(self.named["self"])
        self.dims = [dim for dim, index in enumerate(self.named["indices"]) if index is not None]
        self.span, _ = index_dims(self.named["indices"], self.table.ndim)
        self.index_shape = torch.broadcast_shapes(*(value(self.named["indices"][dim]).shape for dim in self.dims))

    def strategy(self, table: Shard | None, values: Shard | None, wanted: Shard | None) -> OpStrategy | None:
        """Given how the table and the values are anchored, and how the result is wanted."""
        if self.sharding.allows_unordered and (strategy := within_rank(self.node, table, values, wanted)):
            return strategy
        if not all(x.is_ordered for x in (table, values, wanted) if x):
            return None
        if "values" not in self.named:
            if not table or table.dim not in self.dims:
                return None
            result = wanted if wanted and wanted.dim in self.span else self._spread(self.index_shape, self.span.start)
            return self._pull(table, result) if result and len(self.dims) == 1 else self._read_own(table)
        accumulates, written = self.named["accumulate"], value(self.named["values"]).shape
        table = table or wanted
        if not table and values and not accumulates:
            table = self._spread([self.table.shape[self.dims[0]]], self.dims[0])
        if not table or table.dim not in self.dims:
            return None
        full = [*self.table.shape[: table.dim], *self.index_shape, *self.table.shape[table.dim + 1 :]]
        if values and len(self.dims) == 1 and values.dim in self.span and same_shape(written, full):
            return self._push(table, values)
        return None if values else self._write_own(table)

    def following(self, table: Shard) -> OpStrategy | None:
        """A store of a few tokens leaves the table as it is, so it need not wait for the rest of the graph."""
        is_few = self._is_store() and not self.sharding.is_long(self.index_shape[0])
        return self._write_own(table) if is_few and self.dims == [table.dim] and table.is_plain else None

    def _is_store(self) -> bool:
        return len(self.dims) == len(self.index_shape) == 1 and not self.named["accumulate"]

    def _spread(self, shape: Any, offset: int) -> Shard | None:
        long = [dim for dim, size in enumerate(shape) if self.sharding.is_long(size)]
        return Shard(offset + long[-1], self.sharding.zigzag(shape[long[-1]])) if long else None

    def _shuffle(self, build: ShardBuilder, index: Node, table: Shard, entries: Shard) -> tuple[Any, ...]:
        dim = entries.dim - self.span.start
        before, after = math.prod(self.index_shape[:dim]), math.prod(self.index_shape[dim + 1 :])
        flat = Shard(0, entries.layout.scaled(after), before * entries.outer)
        return build.reshape(index, [math.prod(self.index_shape)]), table.encode(), flat.encode(), False

    def _pull(self, table: Shard, result: Shard) -> OpStrategy:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            x, index = operands
            rows = build.collective(ops.pull, x, *self._shuffle(build, index, table, result), build.group.rank)
            return build.reshape(rows, result.shape(value(self.node).shape, build.group.rank))

        return OpStrategy([table, None], [result], emit, communicates=True)

    def _push(self, table: Shard, values: Shard) -> OpStrategy:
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

        return OpStrategy([table, None, values], [table], emit, communicates=True)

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
        return build.pad(x, table.dim, 0, 1), local

    def _read_own(self, table: Shard) -> OpStrategy:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            return build(aten.index.Tensor, *self._redirected(build, table, operands[0], operands[1:]))

        return OpStrategy([table, *[None] * len(self.dims)], [SUM], emit)

    def _write_own(self, table: Shard) -> OpStrategy:
        def emit(build: ShardBuilder, operands: list[Node]) -> Node:
            x, *indices, values = operands
            has_tokens = table.is_plain and build.group.rank in table.layout.owners
            if self._is_store() and has_tokens and hint(self.index_shape[0]):
                return _store_own(build, table, x, indices[0], values)
            padded = build(
                aten.index_put.default, *self._redirected(build, table, x, indices), values, self.named["accumulate"]
            )
            return build.contiguous(build(aten.slice.Tensor, padded, table.dim, 0, value(x).shape[table.dim]))

        return OpStrategy([table, *[None] * len(self.dims), None], [table], emit)


def _store_own(build: ShardBuilder, table: Shard, x: Node, index: Node, values: Node) -> Node:
    """A write that Inductor can make in place. An entry of another rank's repeats one of this rank's own.

    If the rank has none, its first token gets the value that it has.
    """

    def store(x: Tensor, index: Tensor, values: Tensor, length: Size, runs: list[tuple[Size, Size, Size]]) -> Tensor:
        index = torch.where(index < 0, index + length, index)
        rows = torch.where((index < 0) | (index >= length), x.shape[table.dim], -1)  # out of range on every rank
        for start, stop, offset in runs:
            rows = torch.where((index >= start) & (index < stop), index - start + offset, rows)
        source = torch.where(rows >= 0, torch.arange(index.shape[0], device=index.device), rows.argmax())
        before: list[Tensor | None] = [None] * table.dim
        values = values.expand(*x.shape[: table.dim], index.shape[0], *x.shape[table.dim + 1 :])
        values = torch.where(rows.amax() >= 0, aten.index(values, [*before, source]), x.narrow(table.dim, 0, 1))
        return aten.index_put(x, [*before, aten.index(rows, [source]).clamp_min(0)], values)

    sizes = build.sizes((table.layout.length, list(table.layout.stored_runs(build.group.rank))))
    return build.inline(store, x, index, values, *sizes, decomposition_table=select_decomp_table())


def multiplies(node: Node) -> bool:
    """Whether it reads each entry so often, as of keys by index, that gathering them moves the least."""
    if packet(node) not in _LOOK_UPS:
        return False
    named = arguments(node)
    return size_in_bytes(named.get("values", node)) >= _MANY_TIMES * size_in_bytes(named["self"])


@rule(aten.index_put)
def _store(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    is_table = offer.slot == 0 and not offer.is_result and not has_mask(node.args[1])
    along_tokens = Lookup(node, sharding).following(offer.shard) if is_table else None
    return along_tokens or unindexed_dims(node, offer, sharding)


def _look_up(node: Node, sharding: Sharding) -> OpStrategy | None:
    """Where a look-up runs along an anchored sequence, move the entries it names and gather nothing."""
    if has_mask(node.args[1]):
        return None
    if node in sharding.strategies and multiplies(node):
        return None
    anchored: list[Any] = [sharding.placement(x) if sharding.is_anchored(x) else None for x in tensor_operands(node)]
    held = sharding.placement(node)
    wanted = held if isinstance(held, Shard) else sharding.wanted.get(node)
    return Lookup(node, sharding).strategy(anchored[0], anchored[-1], wanted)


declare(*_LOOK_UPS, revise=_look_up)
