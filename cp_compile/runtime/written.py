"""Sharded inputs that a graph writes to, such as a static or a rolling cache."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.compat.tensors import is_sole_owner, swap
from cp_compile.options import Settings
from cp_compile.runtime import sharded
from cp_compile.runtime.contents import Contents
from cp_compile.runtime.sharded import ShardedTensor
from cp_compile.runtime.warnings import warn_once

_IS_SHARED = (
    "a cache is gathered after each call, since another tensor or array shares its memory. "
    "Give each cache a tensor of its own."
)
_IS_VIEWED = (
    "cp_compile: a graph writes to a sharded cache while a view of its full value, such as a numpy array, is in use. "
    "Take that view of cp_compile.full(cache)."
)


@contextlib.contextmanager
def as_shard(x: Tensor, dim: int, settings: Settings) -> Iterator[ShardedTensor]:
    """A plain cache becomes a sharded tensor, in place. If another tensor views it, it stays whole."""
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        contents = sharded.shard(x, dim, settings.mesh)._contents
        shard = ShardedTensor(contents, x.shape, x.stride())
    if all(collectives.all_gather_object(contents.group, is_sole_owner(x))):
        swap(x, shard)
        del shard  # which is now the full tensor
        yield x  # type: ignore[misc]
    else:
        warn_once(_IS_SHARED)
        yield shard
        x.copy_(sharded.full(shard))


@contextlib.contextmanager
def writable_local(x: ShardedTensor) -> Iterator[Tensor]:
    """This rank's part, as graphs take it. What is written to it, is written to `x`."""
    contents, shard = x._contents, x._shard_between_graphs()
    if isinstance(contents, Contents) and x._shard() == shard and not contents.has_gathered_view:
        if contents.gathered is not None and contents.lent is not None and not is_sole_owner(contents.gathered):
            raise NotImplementedError(_IS_VIEWED)
        contents.gathered = contents.lent = None
        yield x._writable_data()
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)
    else:
        local, like = (
            sharded.local_for_graph(x).clone(),
            Contents.derived(contents, torch.empty(0), shard, contents.lineage),
        )
        yield local
        x.copy_(sharded.from_local(local, like, shard))
