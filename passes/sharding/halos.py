"""For ops that read a few neighbours of each token: each run of outputs fetches the inputs that it reads."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cp_compile import ops
from cp_compile.comm import shuffle
from cp_compile.ir.layout import Shard
from cp_compile.ir.sizes import Size
from cp_compile.passes.nodes import aten, value
from cp_compile.passes.sharding.builder import ShardBuilder


@dataclass(frozen=True)
class Halo:
    """A rank computes on its runs laid end to end. `margin` outputs at each joint are garbage."""

    inputs: Shard
    outputs: Shard
    stride: int
    margin: int
    #: How far ahead of its own position an output begins to read. Beyond the sequence are zeros.
    before: Size

    def _shuffle(self, build: ShardBuilder) -> tuple[Any, ...]:
        layout, geometry = self.outputs.layout, (self.stride, self.margin)
        index = build(ops.halo_index, layout.encode(), *geometry, self.before)
        return index, self.inputs.encode(), Shard(0, shuffle.with_halo(layout, *geometry)).encode(), True

    def fetched_length(self, rank: int) -> Size:
        return shuffle.with_halo(self.outputs.layout, self.stride, self.margin).size(rank)

    def fetch(self, build: ShardBuilder, x: Node) -> Node:
        return build.collective(ops.pull, x, *self._shuffle(build), build.group.rank)

    def send_back(self, build: ShardBuilder, x: Node) -> Node:
        """The transpose of `fetch`."""
        zeros = build.full(self.inputs.shape(value(x).shape, build.group.rank), 0, value(x))
        return build.collective(ops.push, zeros, x, *self._shuffle(build), True)

    def _runs(self, build: ShardBuilder, x: Node, gap: int) -> list[Node]:
        sizes = [stop - start for start, stop, _ in self.outputs.layout.stored_runs(build.group.rank)]
        starts = itertools.accumulate((size + gap for size in sizes), initial=0)
        return [
            build(aten.slice.Tensor, x, self.outputs.dim, start, start + size) for start, size in zip(starts, sizes)
        ]

    def drop_joints(self, build: ShardBuilder, x: Node) -> Node:
        return build(aten.cat.default, self._runs(build, x, self.margin), self.outputs.dim) if self.margin else x

    def add_joints(self, build: ShardBuilder, x: Node) -> Node:
        dim, shape = self.outputs.dim, value(x).shape
        if not self.margin:
            return x
        joint = build.full([*shape[:dim], self.margin, *shape[dim + 1 :]], 0, value(x))
        return build(aten.cat.default, [part for run in self._runs(build, x, 0) for part in (joint, run)][1:], dim)
