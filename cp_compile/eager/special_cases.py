"""The eager ops that a compiled graph never has: fused attention, those sized by data, and autograd's zeros."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.comm.agreement import fingerprint
from cp_compile.compat.autograd import in_backward
from cp_compile.eager.attention import ATTENTION_CASES
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Layout, Shard
from cp_compile.passes.nodes import aten
from cp_compile.passes.sharding.builder import EagerBuilder
from cp_compile.passes.sharding.canonical import crop
from cp_compile.runtime.contents import Contents, Lineage
from cp_compile.runtime.sharded import ShardedTensor, is_sharded, plain


def _by_mask(op: Any, x: Any, indices: Sequence[Tensor | None]) -> Any:
    """``x[mask]``. Each rank keeps the chosen tokens that it has, and the mask says how many the others do."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or not is_sharded(x):
        return NotImplemented
    shard, contents = x._shard(), x._contents
    if mask.shape != x.shape[: mask.ndim] or shard.dim >= mask.ndim:
        return NotImplemented
    mask = plain(mask)
    before, after = math.prod(mask.shape[: shard.dim]), math.prod(mask.shape[shard.dim + 1 :])
    entries = Shard(0, shard.layout.scaled(after), before * shard.outer).flattened().layout
    counts = mask.flatten().cumsum(0)[[stop - 1 for stop in entries.stops]].tolist()
    chosen = Shard(0, Layout.of(list(zip(entries.owners, counts))))
    local = contents.data[shard.take(mask, contents.group.rank)].contiguous()
    result = Contents.derived(contents, local, chosen, Lineage.after(fingerprint(op), [contents], [mask]))
    return ShardedTensor(result, (chosen.layout.length, *x.shape[mask.ndim :]))


def _new(op: Any, x: ShardedTensor, size: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """``x.new_zeros(size)`` and the like. A backward formula is about to write the gradient `x` into it."""
    contents, held = x._contents, x._shard()
    is_alike = in_backward() and len(size) == x.ndim and size[held.dim] >= x.shape[held.dim] > 0
    if not is_alike:
        return op(contents.like, size, *args, **kwargs)
    shard = (
        held
        if size[held.dim] == x.shape[held.dim]
        else BoundaryShard(held.dim).shard(size[held.dim], contents.group.size)
    )
    shape = shard.shape(size, contents.group.rank)
    is_strided = op is aten.new_empty_strided.default
    local = contents.like.new_empty(shape, **kwargs) if is_strided else op(contents.like, shape, *args, **kwargs)
    result = Contents.derived(contents, local, shard, Lineage(fingerprint((op, size, args))))
    return ShardedTensor(result, size, args[0] if is_strided else None)


def _select_backward(op: Any, grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    """With the dimension put back first, its zeros are sharded like it."""
    dim, index = dim % len(sizes), index % sizes[dim]
    return aten.slice_backward(grad.unsqueeze(dim), sizes, dim, index, index + 1, 1)


def _cropped(op: Any, x: ShardedTensor, *args: Any) -> Any:
    result = crop(EagerBuilder(x._contents.group), x, *args)
    return NotImplemented if result is None else result


SPECIAL_CASES: dict[Any, Callable[..., Any]] = {
    **ATTENTION_CASES,
    aten.index.Tensor: _by_mask,
    aten.constant_pad_nd.default: _cropped,
    aten.select_backward.default: _select_backward,
    **{
        op.default: _new
        for op in (aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided)
    },
}
