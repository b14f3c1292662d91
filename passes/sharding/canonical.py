"""Rewrites ops that have no sharding rule into ones that do."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.ir.sizes import dim_order
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, aten, is_dense, is_tensor, packet, value, values

Rewrite = Callable[[Builder, Node], Node | None]


def _empty(build: Builder, node: Node) -> Node | None:
    """Strides name global sizes, but their order holds for a shard too."""
    fake = value(node)
    if not is_dense(fake):
        return None
    return build(aten.empty_permuted.default, list(fake.shape), dim_order(fake), dtype=fake.dtype, device=fake.device)


def _uniform(build: Builder, like: Tensor) -> Node:
    return build(aten.rand.default, list(like.shape), dtype=torch.float32, device=like.device)


def _bernoulli(build: Builder, node: Node) -> Node | None:
    named = arguments(node)
    if named.get("generator"):
        return None
    chance = named.get("p", named["self"])
    drawn = build(aten.lt.Tensor if is_tensor(chance) else aten.lt.Scalar, _uniform(build, value(node)), chance)
    return build.ordered_like(build.cast(drawn, value(node).dtype), value(node))


def _normal(build: Builder, node: Node) -> Node | None:
    """The Box-Muller transform."""
    fake = value(node)
    if (
        node.target is not aten.randn.default
        or fake.ndim < 2
        or fake.dtype not in (torch.float32, torch.bfloat16, torch.float16)
    ):
        return None
    logarithm = build(aten.log1p.default, build(aten.neg.default, _uniform(build, fake)))
    radius = build(aten.sqrt.default, build(aten.mul.Tensor, logarithm, -2.0))
    cosine = build(aten.cos.default, build(aten.mul.Tensor, _uniform(build, fake), math.tau))
    return build.cast(build(aten.mul.Tensor, radius, cosine), fake.dtype)


def _crop(build: Builder, node: Node) -> Node | None:
    """A negative pad, as in the gradient of a pad, is a slice."""
    x, pad = node.args[0], values(node.args[1])
    if not any(guard_or_false(width < 0) for width in pad):
        return None
    for dim, left, right in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        if left < 0 or right < 0:
            x = build(aten.slice.Tensor, x, dim, max(-left, 0), value(x).shape[dim] + min(right, 0))
    return build(node.target, x, [max(width, 0) for width in pad], arguments(node)["value"])


def _masked_look_up(build: Builder, node: Node) -> Node:
    x, mask, indices, fill = node.args
    sizes = value(x).shape
    indices = [
        i and build(aten.clamp_max.default, build(aten.clamp_min.default, i, -n), n - 1) for i, n in zip(indices, sizes)
    ]
    return build(aten.where.self, mask, build(aten._unsafe_index.Tensor, x, indices), build.full([], fill, value(node)))


_REWRITES: dict[Any, Rewrite] = {
    aten.new_empty_strided: _empty,
    aten.empty_strided: _empty,
    aten.constant_pad_nd: _crop,
    aten._unsafe_masked_index: _masked_look_up,
    aten.bernoulli: _bernoulli,
    aten.randn: _normal,
}


def canonicalize(graph: Graph, job: Job) -> None:
    build = Builder(graph)
    for node in list(graph.nodes):
        if rewrite := _REWRITES.get(packet(node)):
            with build.before(node):
                if new := rewrite(build, node):
                    node.replace_all_uses_with(new)
                    graph.erase_node(node)
    graph.eliminate_dead_code()
