"""Convolutions. Along the sequence, each run of outputs fetches the inputs that it reads: its halo."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cp_compile import ops
from cp_compile.comm import shuffle
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import REPLICATED, SUM
from cp_compile.ir.sizes import Size, same
from cp_compile.passes.nodes import arguments, aten, results_of, tensor_operands, value, values
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import Offer, rule
from cp_compile.passes.sharding.rules.cuts import widened


@dataclass(frozen=True)
class _Halo:
    """A rank convolves its runs laid end to end. `margin` outputs at each joint are garbage."""

    inputs: Shard
    outputs: Shard
    stride: int
    margin: int
    padding: list[Size]

    @staticmethod
    def of(
        named: dict[str, Any], shard: Shard, lengths: tuple[Size, Size], is_output: bool, sharding: Sharding
    ) -> _Halo | None:
        spatial = value(named["input"]).ndim - 2
        stride, padding, dilation = (
            list(values(named[x])) * (spatial // len(named[x])) for x in ("stride", "padding", "dilation")
        )
        axis = shard.dim - 2
        other = _counterpart(shard.layout, lengths[not is_output], stride[axis], sharding)
        if named["transposed"] or not shard.is_plain or other is None:
            return None
        inputs, outputs = (Shard(shard.dim, other), shard) if is_output else (shard, Shard(shard.dim, other))
        if sharding.has_empty_shard(outputs.layout):
            return None
        reach = dilation[axis] * (int(value(named["weight"]).shape[shard.dim]) - 1)
        return _Halo(inputs, outputs, int(stride[axis]), int(reach // stride[axis]), padding)

    @property
    def local_padding(self) -> list[Size]:
        return [0 if axis == self.inputs.dim - 2 else width for axis, width in enumerate(self.padding)]

    def _shuffle(self, build: ShardBuilder) -> tuple[Any, ...]:
        layout, geometry = self.outputs.layout, (self.stride, self.margin)
        index = build(ops.halo_index, layout.encode(), *geometry, self.padding[self.inputs.dim - 2])
        return index, self.inputs.encode(), Shard(0, shuffle.with_halo(layout, *geometry)).encode(), True

    def fetch(self, build: ShardBuilder, x: Node) -> Node:
        return build.collective(ops.pull, x, *self._shuffle(build), build.group.rank)

    def send_back(self, build: ShardBuilder, grad: Node, like: Node) -> Node:
        zeros = build.full(value(like).shape, 0, value(grad))
        return build.collective(ops.push, zeros, grad, *self._shuffle(build), True)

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


def _counterpart(layout: Layout, length: Size, stride: int, sharding: Sharding) -> Layout | None:
    """A layout for the other side of the convolution, such that few tokens change rank."""
    known = next((x for x in (layout, *sharding.layouts) if same(x.length, length)), None)
    if known or stride > 1:
        return known or sharding.spread(length)
    return widened(layout, 0, length, sharding) if length > layout.length else layout.cut(0, length)


@rule(aten.convolution, is_costly=True)
def _convolution(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    weights = [REPLICATED] * (len(tensor_operands(node)) - 1)
    if offer.slot != 0 or shard.dim == 1:
        return None
    if shard.dim == 0:
        return OpStrategy([shard, *weights], [shard])
    lengths = value(named["input"]).shape[shard.dim], value(node).shape[shard.dim]
    halo = _Halo.of(named, shard, lengths, offer.is_result, sharding)
    if halo is None:
        return None

    def emit(build: ShardBuilder, operands: list[Node]) -> Node:
        changes = dict(zip(("input", "weight", "bias"), (halo.fetch(build, operands[0]), *operands[1:])))
        return halo.drop_joints(
            build, build(node.target, *(named | changes | {"padding": halo.local_padding}).values())
        )

    return OpStrategy([halo.inputs, *weights], [halo.outputs], emit, communicates=True)


@rule(aten.convolution_backward, is_costly=True)
def _convolution_backward(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    if offer.slot > (0 if offer.is_result else 1) or shard.dim == 1:
        return None
    if shard.dim == 0:
        return OpStrategy([shard, shard, None], [shard, SUM, SUM])
    lengths = value(named["input"]).shape[shard.dim], value(named["grad_output"]).shape[shard.dim]
    halo = _Halo.of(named, shard, lengths, offer.slot == 0 and not offer.is_result, sharding)
    if halo is None:
        return None

    def emit(build: ShardBuilder, operands: list[Node]) -> list[Node | None]:
        grad, x, weight = operands
        changes = {"grad_output": halo.add_joints(build, grad), "input": halo.fetch(build, x), "weight": weight}
        local = build(node.target, *(named | changes | {"padding": halo.local_padding}).values())
        grads = [None if fake is None else build.item(local, i) for i, fake in enumerate(results_of(node))]
        return [None if grads[0] is None else halo.send_back(build, grads[0], x), *grads[1:]]

    return OpStrategy([halo.outputs, halo.inputs, None], [halo.inputs, SUM, SUM], emit, communicates=True)
