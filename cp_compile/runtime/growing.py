"""A cache that grows by concatenation. New tokens go to one rank at a time, into spare room behind the old ones."""

import functools

import torch
from torch import Tensor

from cp_compile.attention.decoding import Cached
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import contiguous_strides
from cp_compile.runtime.contents import Contents, Lineage, Room
from cp_compile.runtime.sharded import ShardedTensor

#: A rank's share of the tokens, and its spare room, each exceed what is needed by at most one part in so many.
_SLACK = 50


class GrowingCache:
    """A cache within one call of a graph, which adds tokens to it once, if it `grows`."""

    def __init__(self, x: ShardedTensor, grows: bool) -> None:
        self._x, self._grows, self._room = x, grows, getattr(x._root()._contents, "room", None)
        self._shard = x._shard().flattened()
        self._held = Cached(x._contents.data, self._shard.layout)

    def read(self, new: Tensor) -> Cached:
        if self._grows:
            self._grows = False
            self._append(new)
        return self._held

    def grown(self, new: Tensor, identity: str) -> ShardedTensor:
        """What concatenation gives."""
        local, layout = self.read(new)
        shard = Shard(self._shard.dim, layout)
        contents = Contents.derived(self._x._contents, local, shard, Lineage())
        contents.identity, contents.is_cache, contents.room = identity, True, self._room
        shape = shard.shape(local.shape, None)
        return ShardedTensor(contents, shape, contiguous_strides(shape))

    def _append(self, new: Tensor) -> None:
        (local, layout), dim, group = self._held, self._shard.dim, self._x._contents.group
        layout = _dealt(layout, new.shape[dim], group.size)
        held, added = local.shape[dim], new.shape[dim] * (layout.owners[-1] == group.rank)
        room = self._room
        if room is None or not room.follows(local, added):
            room = self._room = _room_around(local, dim, added)
        room.buffer.narrow(dim, room.used, added).copy_(new.narrow(dim, 0, added))
        room.used += added
        self._held = Cached(room.buffer.narrow(dim, room.used - held - added, held + added), layout)


@functools.lru_cache(16)  # all layers ask the same
def _dealt(layout: Layout, count: int, ranks: int) -> Layout:
    """With `count` more tokens. A rank goes on taking them until it is ahead, so that the runs stay few."""
    sizes = [layout.size(rank) for rank in range(ranks)]
    is_ahead = sizes[layout.owners[-1]] + count > min(sizes) + layout.length // (_SLACK * ranks)
    owner = sizes.index(min(sizes)) if is_ahead else layout.owners[-1]
    return Layout.join([layout, Layout((owner,), (count,))])


def _room_around(local: Tensor, dim: int, added: int) -> Room:
    held, shape = local.shape[dim], list(local.shape)
    shape[dim] = held + added + held // _SLACK
    with torch.inference_mode(False):  # a later call may run outside that mode
        buffer = local.new_empty(shape)
    buffer.narrow(dim, 0, held).copy_(local)
    return Room(buffer, dim, held)
