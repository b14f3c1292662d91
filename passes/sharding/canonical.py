"""Rewrites ops that have no sharding rule into ones that do."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.ir.sizes import Size, dim_order, same, same_shape
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, aten, is_dense, is_tensor, packet, value, values

Rewrite = Callable[[Builder, Node], Node | None]


def _empty(build: Builder, node: Node) -> Node | None:
    """Strides name global sizes, but their order holds for a shard too."""
    fake = value(node)
    if not is_dense(fake):
        return None
    order = dim_order(fake)
    stored = build(aten.empty.memory_format, [fake.shape[dim] for dim in order], dtype=fake.dtype, device=fake.device)
    return build(aten.permute.default, stored, [order.index(dim) for dim in range(fake.ndim)])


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


def crop(build: Builder, x: Any, pad: Sequence[Size], fill: Any = 0) -> Any:
    """A negative pad, as in the gradient of a pad, is a slice. None if there is none."""
    if not any(guard_or_false(width < 0) for width in pad):
        return None
    for dim, left, right in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        if left < 0 or right < 0:
            x = build(aten.slice.Tensor, x, dim, max(-left, 0), value(x).shape[dim] + min(right, 0))
    return build(aten.constant_pad_nd.default, x, [max(width, 0) for width in pad], fill)


def _crop(build: Builder, node: Node) -> Node | None:
    return crop(build, node.args[0], values(node.args[1]), arguments(node)["value"])


def _masked_look_up(build: Builder, node: Node) -> Node:
    x, mask, indices, fill = node.args
    sizes = value(x).shape
    indices = [
        i and build(aten.clamp_max.default, build(aten.clamp_min.default, i, -n), n - 1) for i, n in zip(indices, sizes)
    ]
    return build(aten.where.self, mask, build(aten._unsafe_index.Tensor, x, indices), build.full([], fill, value(node)))


def _grid_indices(build: Builder, node: Node) -> list[tuple[int, Node]]:
    """Each indexed dimension with a vector, if the indices span a grid, as those of an upsampling do."""
    used = {dim: index for dim, index in enumerate(node.args[1]) if index is not None}
    if len(used) < 2 or max(used) - min(used) >= len(used) or not value(node).is_floating_point():
        return []
    for axis, index in enumerate(used.values()):
        shape = [1] * (len(used) - value(index).ndim) + list(value(index).shape)
        others = shape[:axis] + shape[axis + 1 :]
        if len(shape) != len(used) or value(index).dtype != torch.int64 or not all(same(n, 1) for n in others):
            return []
    if max(value(index).ndim for index in used.values()) != len(used):
        return []
    return [(dim, build.reshape(index, [value(index).numel()])) for dim, index in used.items()]


def _grid_look_up(build: Builder, node: Node) -> Node | None:
    """One dimension at a time, so that only the sharded one's look-up communicates."""
    x = node.args[0]
    for dim, index in _grid_indices(build, node):
        x = build(node.target, x, [None] * dim + [index])
    return None if x is node.args[0] else build.ordered_like(x, value(node))


def _grid_sum(build: Builder, node: Node) -> Node | None:
    """The gradient of `_grid_look_up`."""
    named = arguments(node)
    base, x = named["self"], named["values"]
    steps = _grid_indices(build, node) if named["accumulate"] else []
    shape = [value(dict(steps)[dim]).numel() if dim in dict(steps) else n for dim, n in enumerate(value(base).shape)]
    if not steps or not same_shape(value(x).shape, shape):
        return None
    for dim, index in reversed(steps):
        shape[dim] = value(base).shape[dim]
        target = base if dim == steps[0][0] else build.full(shape, 0, value(base))
        x = build(node.target, target, [None] * dim + [index], x, True)
    return x


def _stack(build: Builder, node: Node) -> Node | None:
    """Inductor's ``stack`` joins its parts along one of their own dimensions, which may be the sharded one."""
    joined = node.args[0]
    if packet(joined) is not aten.cat or len(joined.users) > 1 or node.target is not aten.view.default:
        return None
    parts, dim = joined.args[0], arguments(joined)["dim"] % value(joined).ndim
    shape = [*value(node).shape[:dim], *value(node).shape[dim + 1 :]]
    if not all(same_shape(value(x).shape, shape) for x in parts):
        return None
    stacked = build(aten.cat.default, [build(aten.unsqueeze.default, x, dim) for x in parts], dim)
    return build.ordered_like(stacked, value(node))


_REWRITES: dict[Any, Rewrite] = {
    aten.new_empty_strided: _empty,
    aten.empty_strided: _empty,
    aten.constant_pad_nd: _crop,
    aten._unsafe_masked_index: _masked_look_up,
    **dict.fromkeys((aten.index, aten._unsafe_index), _grid_look_up),
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _grid_sum),
    aten.view: _stack,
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
