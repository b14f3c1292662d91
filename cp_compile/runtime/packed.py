"""A tensor whose rows share prefixes, between graphs: each distinct token is stored once until a row is read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_compile.comm.collectives import reduced_dtype
from cp_compile.comm.group import Group
from cp_compile.comm.shuffle import Shuffle
from cp_compile.compat.autograd import CHECKPOINT_NODE, in_backward, is_gradient_watched, origins
from cp_compile.compat.tensors import is_fake
from cp_compile.ir.convention import BoundaryShard, TokenDims
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import contiguous_strides
from cp_compile.ops.library import define
from cp_compile.runtime.contents import Contents, Lineage
from cp_compile.runtime.lazy import untraced
from cp_compile.runtime.prefix_tree import PrefixTree
from cp_compile.runtime.sharded import Origin, ShardedTensor, full, meet, plain, take_apart

GRADIENT_OF_ROWS = (
    "cp_compile: the rows of this batch share prefixes, so a tensor that goes into a compiled graph got only the sum "
    "of their gradients. To read each row's, call retain_grad or add your hook before that graph runs, or set "
    "share_prefixes=False."
)


class Packing(NamedTuple):
    tree: PrefixTree
    dims: TokenDims
    #: Whether it is a gradient, of which a node holds the sum over its tokens. Each of those then gets an equal part.
    is_sum: bool = False


def _shuffle(group: Group, nodes: Tensor, size: int) -> Shuffle:
    """From the packed sequence to the flattened batch. Both are the first dimension."""
    rows, length = nodes.shape
    packed, batch = (Layout.zigzag(count, group.size) for count in (size, length))
    return Shuffle(group, Shard(0, packed), Shard(0, batch, rows), nodes.flatten(), is_padded=False)


def _expand(packed: Tensor, nodes: Tensor, dims: list[int], columns: int, name: str, size: int) -> Tensor:
    group, by_node = Group.named(name), packed.movedim(dims, (0, 1))[0]
    size = size or int(nodes.max()) + 1
    by_token = _shuffle(group, nodes, size).pull(by_node) if group.size > 1 else by_node[nodes.flatten()]
    return by_token.unflatten(0, (len(nodes), columns)).movedim((0, 1), dims).contiguous()


#: From this rank's nodes to its `columns` of each row. The tree's `size` may be left as 0.
_expand_op = define(
    "expand_rows(Tensor packed, Tensor nodes, int[] dims, SymInt columns, str group, int size) -> Tensor",
    _expand,
    lambda packed, nodes, dims, columns, *_: packed.new_empty(
        TokenDims(*dims).shape(packed.shape, len(nodes), columns)
    ),
)


class PackedContents(Contents):
    """Those of a `ShardedTensor` whose shard is yet to be made from `inner`, which has one row of all the nodes."""

    def __init__(self, inner: Tensor, nodes: Tensor, dims: TokenDims, packing: Packing | None, like: Contents) -> None:
        """A trace has no `packing`."""
        super().__init__(like.data, BoundaryShard(dims.sequence), like.group, like.identity, like.timeout)
        del self.data
        self.inner, self.nodes, self.dims, self.packing = inner, nodes, dims, packing
        self.is_gradient_read = False
        self.lineage, self.is_whole = like.lineage, like.group.size == 1

    @property
    def like(self) -> Tensor:
        return self.inner._contents.like if isinstance(self.inner, ShardedTensor) else self.inner

    @property
    def is_packed(self) -> bool:
        """Until it is written to."""
        return not (self.is_materialized or self.is_writable)

    @property
    def stored(self) -> Tensor:
        return self._own_nodes if self.is_packed else self.data

    @property
    def _own_nodes(self) -> Tensor:
        return self.inner._contents.data if isinstance(self.inner, ShardedTensor) else self.inner

    @functools.cached_property
    def data(self) -> Tensor:  # type: ignore[override]
        group, nodes, size = self.group, self.nodes, self.packing.tree.size if self.packing else 0
        if self.packing and self.packing.is_sum and not in_backward():
            raise RuntimeError(GRADIENT_OF_ROWS)
        if not is_fake(nodes):
            meet(self, Lineage.after(size, [self]), self.timeout)
        shard = self.boundary.shard(nodes.shape[1], group.size)
        rows = _expand_op(self._own_nodes, nodes, self.dims, shard.layout.size(group.rank), group.name, size)
        if self.packing and self.packing.is_sum:
            counts = shard.at(1).take(nodes.flatten().bincount()[nodes], group.rank)
            rows /= counts.view(*counts.shape, *[1] * (rows.ndim - 2)).movedim((0, 1), self.dims)
        return rows

    def flatten(self) -> tuple[list[str], Any]:
        names, metadata = super().flatten()
        return ([*names, "_nodes"], (*metadata[:-1], (_traced, self.dims))) if self.is_packed else (names, metadata)


def _traced(like: Contents, tensors: dict[str, Tensor], dims: TokenDims) -> Contents:
    return PackedContents(like.data, tensors["_nodes"], dims, None, like)


def packing_of(x: Any) -> Packing | None:
    if not isinstance(x, ShardedTensor):
        return None
    x._notice_writes()
    contents = x._contents
    return contents.packing if isinstance(contents, PackedContents) and contents.is_packed else None


def needs_only_sums(x: Tensor) -> bool:
    """Whether a packed tensor can do with the sum of equal tokens' gradients. A checkpoint gets one answer twice."""
    if not x.requires_grad:
        return True
    if x.is_leaf:  # a reentrant checkpoint makes leaves in the backward pass, whose gradients it only passes on
        is_read = not in_backward()
    else:
        is_read = not all(node.name() in ("_ExpandedBackward", CHECKPOINT_NODE) for node in origins(x))
    contents: Any = x._contents  # type: ignore[attr-defined]
    contents.is_gradient_read |= is_read or is_gradient_watched(x)
    return not contents.is_gradient_read


def wrapped(inner: Tensor, packing: Packing) -> ShardedTensor:
    """Outside autograd's sight."""
    tree, dims, _ = packing
    like = Contents(tree.nodes, BoundaryShard(dims.sequence), Group(), "", None)
    if isinstance(inner, ShardedTensor):
        known = inner._contents
        like = Contents(tree.nodes, like.boundary, known.group, f"{known.identity}/rows", known.timeout)
    shape = dims.shape(inner.shape, *tree.shape)
    return ShardedTensor(PackedContents(inner, tree.nodes, dims, packing, like), shape, contiguous_strides(shape))


class _Expanded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: Tensor, packing: Packing) -> ShardedTensor:
        x = wrapped(inner.detach(), packing)
        ctx.packing, ctx.origin, ctx.timeout = packing, Origin.of(x), x._contents.timeout
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None if grad is None else summed(grad, ctx.packing, ctx.origin, ctx.timeout), None


def summed(grad: Tensor, packing: Packing, origin: Origin, timeout: float | None) -> Tensor:
    """One row with the sum of a gradient over each node's tokens. `origin` is that of the packed tensor."""
    (tree, dims, _), group = packing, origin.group
    if packing_of(grad) == Packing(tree, dims, is_sum=True):
        inner = grad._contents.inner  # type: ignore[attr-defined]
        return inner if group.size > 1 else plain(inner)
    local = origin.local_gradient(grad) if group.size > 1 else full(grad)
    by_token = local.movedim(dims, (0, 1)).flatten(0, 1).to(reduced_dtype(grad.dtype))
    sums = by_token.new_zeros(Layout.zigzag(tree.size, group.size).size(group.rank), *by_token.shape[1:])
    if group.size > 1:
        sums = _shuffle(group, tree.nodes, tree.size).push(sums, by_token, accumulate=True)
    else:
        sums.index_put_((tree.nodes.flatten(),), by_token, accumulate=True)
    return _one_row(sums.to(grad.dtype), packing, group, f"{origin.identity}'", timeout)


def _one_row(by_node: Tensor, packing: Packing, group: Group, identity: str, timeout: float | None) -> Tensor:
    """The packed tensor of which this rank has `by_node`."""
    tree, dims, _ = packing
    local = by_node[None].movedim((0, 1), dims).contiguous()
    if group.size == 1:
        return local
    contents = Contents(local, BoundaryShard(dims.sequence), group, identity, timeout)
    return ShardedTensor(contents, dims.shape(local.shape, 1, tree.size))


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing) -> Tensor:
        ctx.packing, ctx.rows, (tree, dims, _) = packing, weakref.ref(x), packing
        ctx.set_materialize_grads(False)
        if packing_of(x) == packing:
            return x._contents.inner.detach()  # type: ignore[attr-defined]
        if not (isinstance(x, ShardedTensor) and x._contents.group.size > 1):
            by_token = plain(x).movedim(dims, (0, 1)).flatten(0, 1)
            return _one_row(by_token[tree.tokens], packing, Group(), "", None)
        contents, (rows, length) = x._contents, tree.shape
        group, lineage = contents.group, Lineage.after(tree.size, [contents], [tree.tokens])
        local = x._local_under(BoundaryShard(dims.sequence).shard(length, group.size), contents.timeout)
        meet(contents, lineage, contents.timeout)
        batch, packed = (Layout.zigzag(count, group.size) for count in (length, tree.size))
        shuffle = Shuffle(group, Shard(0, batch, rows), Shard(0, packed), tree.tokens, is_padded=False)
        by_node = shuffle.pull(local.movedim(dims, (0, 1)).flatten(0, 1))
        return _one_row(by_node, packing, group, f"{contents.identity}/nodes", contents.timeout)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if (rows := ctx.rows()) is not None and is_gradient_watched(rows):
            raise RuntimeError(GRADIENT_OF_ROWS)
        return None if grad is None else wrapped(grad, ctx.packing._replace(is_sum=True)), None


def expanded(inner: Tensor, packing: Packing) -> ShardedTensor:
    """The batch that the one row of `inner` stands for."""
    return _Expanded.apply(inner, packing)


def take_apart_packed(x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`take_apart` for any value. Of one that is packed, the plain tensor has only the nodes."""
    if (packing := packing_of(x)) and needs_only_sums(x):
        part, rebuild = take_apart_packed(packed(x, packing))
        return part, lambda part: expanded(rebuild(part), packing)
    return take_apart(x) if isinstance(x, ShardedTensor) else (x, lambda x: x)


def packed(x: Tensor, packing: Packing) -> Tensor:
    """One row of the distinct tokens of `x`. What made `x` must need only the sum of equal tokens' gradients."""
    return _Packed.apply(x, packing)
