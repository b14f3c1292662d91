"""The sharding rules of ops that keep each token where it is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile import ops
from cp_compile import torch_internals as internals
from cp_compile.layout import Layout, Shard, Size, formula
from cp_compile.passes.factors import (
    RULES,
    SUM,
    Axes,
    Factors,
    Labels,
    Offer,
    Partial,
    Rule,
    Split,
    aligned,
    factors,
    results_of,
    rule,
)
from cp_compile.passes.lifter import index_dims
from cp_compile.passes.nodes import (
    arguments,
    aten,
    packet,
    prims,
    same,
    same_shape,
    tensor_operands,
    value,
    values,
    with_operands,
)
from cp_compile.passes.shard_builder import ShardBuilder

RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)


def rule_for(node: Node) -> Rule | None:
    op = node.target
    if not isinstance(op, internals.OpOverload):
        return None
    if internals.schema(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    found = RULES.get(op.name()) or RULES.get(op) or RULES.get(packet(node))
    return found or (_pointwise if torch.Tag.pointwise in op.tags else None)


def _dims(x: Any) -> list[Any]:
    return list(range(value(x).ndim))


def _without(x: Any, dims: Iterable[int]) -> list[Any]:
    """The dimensions of `x`, with `dims` whole."""
    whole = {dim % max(value(x).ndim, 1) for dim in dims}
    return [None if dim in whole else dim for dim in _dims(x)]


@factors(
    *(aten.expand, aten.copy, aten.alias, aten.detach, aten.clone, aten._to_copy, aten._conj),
    *(aten.full, aten.fill, aten.zero, aten.empty, aten.empty_permuted, aten.floor_divide, aten.complex, aten.polar),
    *(prims.convert_element_type, prims.device_put, ops.uniform),
)
def _pointwise(node: Node, named: dict[str, Any]) -> Factors:
    results = results_of(node)
    labels = _dims(results[0])
    return Factors([aligned(x, labels, results[0].shape) for x in tensor_operands(node)], [labels] * len(results))


@rule(
    *(
        f"_c10d_functional::{name}"
        for name in ("wait_tensor", "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
    )
)
def _crossing_collective(node: Node, offer: Offer, axes: Axes) -> Split | None:
    """A collective of tensor parallelism, among ranks that hold the same tokens. Two of them cut dimension 0."""
    if len(node.args) > 1 and not internals.shares_only_this_rank(node.args[-1], axes.group.name):
        return None
    is_cut = offer.shard.dim == 0 and not same(value(node).shape[0], value(node.args[0]).shape[0])
    return None if is_cut else Split([offer.shard], [offer.shard])


@factors(aten.permute)
def _permute(node: Node, named: dict[str, Any]) -> Factors:
    labels = _dims(node)
    return Factors([labels], [[labels[dim] for dim in named["dims"]]])


@factors(aten.view.dtype, aten.view_as_real, aten.view_as_complex)
def _reinterpret(node: Node, named: dict[str, Any]) -> Factors:
    old, new = value(named["self"]).shape, value(node).shape
    labels = [dim if same(a, b) else None for dim, (a, b) in enumerate(zip(old, new))] + [None]
    return Factors([labels[: len(old)]], [labels[: len(new)]])


def _exact_quotient(a: Size, b: Size) -> Size | None:
    """``a / b`` if it is whole at every length."""
    ratio = sympy.sympify(formula(a)) / formula(b)
    if ratio.is_integer or sympy.cancel(ratio).is_integer:
        return int(ratio) if ratio.is_number else a // b
    if same(a, b):
        return 1
    return a // b if same(a % b, 0) else None


@rule(*RESHAPES)
def _reshape(node: Node, offer: Offer, axes: Axes) -> Split | None:
    """The sequence keeps its place in the flat order.

    Merged with later dimensions, its tokens grow. Split in two, as into rows and columns, it is sharded
    by whole rows, and the layout is first aligned with those if need be.
    """
    old, new = value(node.args[0]).shape, value(node).shape
    known, other = (new, old) if offer.is_result else (old, new)
    shard = offer.shard
    if any(same(size, 0) for size in known) or not other:
        return None
    # The shard's own factors, in the place of any other formula for the same size.
    other = [shard.outer * shard.layout.length if same(size, known[shard.dim]) else size for size in other]
    before, after = math.prod(known[: shard.dim]) * shard.outer, math.prod(known[shard.dim + 1 :])
    dim, outer = 0, before
    while dim + 1 < len(other) and (rest := _exact_quotient(outer, other[dim])) is not None:
        dim, outer = dim + 1, rest
    length, their_after = _exact_quotient(other[dim], outer), math.prod(other[dim + 1 :])
    if length is None:
        return None
    if (growth := _exact_quotient(after, their_after)) is not None:
        layout: Layout | None = shard.layout.scaled(growth)
    elif (row := _exact_quotient(their_after, after)) is not None:
        layout = _by_rows(shard.layout, row, length, axes)
        shard = Shard(shard.dim, layout.scaled(row), shard.outer) if layout else shard
    else:
        return None
    if layout is None:
        return None
    is_untouched = layout == shard.layout and same(outer, shard.outer)
    source, result = (shard.at(dim) if is_untouched else Shard(dim, layout, outer), shard)[
        :: 1 if offer.is_result else -1
    ]
    shape = result.shape(new, axes.group.rank)
    return Split([source], [result], lambda build, xs: build.reshape(xs[0], shape))


def _by_rows(layout: Layout, row: Size, rows: Size, axes: Axes) -> Layout | None:
    for known in axes.layouts:
        if same(known.length, rows) and known.scaled(row) == layout:
            return known
    stops = [_exact_quotient(stop, row) for stop in layout.stops]
    return axes.spread(rows) if any(stop is None for stop in stops) else Layout(layout.owners, tuple(stops))


@rule(aten._grouped_mm, "transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
def _grouped_product(node: Node, offer: Offer, axes: Axes) -> Split | None:
    """Consecutive rows go to one expert. A rank finds the borders between experts among its own rows."""
    operands, results = tensor_operands(node), results_of(node)
    ndims = [value(x).ndim for x in operands]
    layouts: dict[tuple[int, ...], tuple[list[int | None], list[int | None]]] = {
        (2, 3, 1): ([0, None, None], [0]),  # rows times weights
        (2, 2, 1): ([1, 0, None], [None]),  # the gradient of the weights
        (2, 3, 1, 2): ([0, None, None, 0], [0, None]),  # both gradients
    }
    dims = layouts.get(tuple(ndims))
    if not dims or len(dims[1]) != len(results) or axes.has_empty_shard(offer.shard.layout):
        return None
    if dims[offer.is_result][offer.slot] != offer.shard.dim:
        return None
    inputs, outputs = ([None if dim is None else offer.shard.at(dim) for dim in side] for side in dims)

    def emit(build: ShardBuilder, local: list[Node]) -> Node:
        positions = build.positions(offer.shard, results[0].device)
        borders = build(aten.searchsorted.Tensor, positions, build.cast(local[2], torch.int64))
        matrices = [build.ordered_like(x, value(old)) for x, old in zip(local[:2], operands)]  # for alignment
        args, kwargs = with_operands(node, [*matrices, build.cast(borders, value(local[2]).dtype), *local[3:]])
        return build(node.target, *args, **kwargs)

    return Split(inputs, [x or SUM for x in outputs], emit)


@factors(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.dot)
def _product(node: Node, named: dict[str, Any]) -> Factors:
    *bias, a, b = tensor_operands(node)
    left, right = "bmk"[-value(a).ndim :], "bkn"[-value(b).ndim :] if value(b).ndim > 1 else "k"
    result = left[:-1] + right[-1].replace("k", "")
    operands = [*(aligned(x, result, value(node).shape) for x in bias), left, right]
    return Factors(operands, [result], SUM, 0 if bias else None)


def reduced_dims(node: Node) -> list[int]:
    named, ndim = arguments(node), value(node.args[0]).ndim
    dims = named.get("dim", named.get("dims"))
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


_COMBINED: dict[Any, str] = {aten.sum: "sum", aten.amax: "max", aten.amin: "min", aten.any: "max", aten.prod: "prod"}
_COMBINED |= {aten.max.default: "max", aten.min.default: "min"}


@factors(*_COMBINED)
def kept_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels, dims, results = _dims(node.args[0]), reduced_dims(node), results_of(node)
    kept = _without(node.args[0], dims)
    if results[0].ndim < len(labels):
        kept = [label for label in kept if label is not None]
    op = _COMBINED.get(node.target) or _COMBINED.get(packet(node))
    return Factors([labels], [kept] * len(results), Partial(op) if op else None)


@factors(
    *(aten.cummax, aten.cummin, aten.sort, aten.topk),
    *(aten._softmax, aten._log_softmax, aten.gather, aten.scatter, aten.scatter_reduce),
)
def along_dim(node: Node, named: dict[str, Any]) -> Factors | None:
    """Ops that mix entries along ``dim`` alone."""
    tensors = [*map(value, tensor_operands(node)), *results_of(node)]
    if any(x.ndim != tensors[-1].ndim for x in tensors):
        return None
    dims = named["dims"] if "dims" in named else [named["dim"]]
    labels = _where_equal(_without(tensors[-1], dims), tensors)
    return Factors([labels] * len(tensor_operands(node)), [labels] * len(results_of(node)))


def _where_equal(labels: Labels, tensors: list[Any]) -> Labels:
    """An index may be shorter than what it indexes. If it is not, as with labels of their own, that becomes a guard."""

    def are_equal(first: Size, *others: Size) -> bool:
        return all(same(first, size) or guard_or_false(first == size) for size in others)

    by_dim = zip(labels, *(x.shape for x in tensors))
    return [label if label is not None and are_equal(*sizes) else None for label, *sizes in by_dim]


@rule(aten.scatter_add)
def _scatter_add(node: Node, offer: Offer, axes: Axes) -> Split | None:
    """Along the sequence it counts or pools tokens into a table that every rank has."""
    named, shard = arguments(node), offer.shard
    if offer.is_result or offer.slot == 0 or shard.dim != named["dim"] % value(node).ndim:
        return along_dim(node, offer, axes)
    return (
        Split([SUM, shard, shard], [SUM])
        if same_shape(value(named["index"]).shape, value(named["src"]).shape)
        else None
    )


@factors(aten.histc)
def _histogram(node: Node, named: dict[str, Any]) -> Factors | None:
    """With no range given, the bins would depend on the shard."""
    return Factors([_dims(named["self"])], [[None]], SUM) if named["min"] != named["max"] else None


@factors(aten.constant_pad_nd)
def unpadded_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels = _without(node, [-1 - i // 2 for i, width in enumerate(named["pad"]) if width != 0])
    return Factors([labels], [labels])


@factors(aten.repeat)
def _repeat(node: Node, named: dict[str, Any]) -> Factors:
    labels = [dim if same(times, 1) else None for dim, times in enumerate(values(named["repeats"]))]
    skipped = len(labels) - value(named["self"]).ndim
    return Factors([labels[skipped:]], [[None] * skipped + labels[skipped:]])


@factors(aten.select, aten.unbind, aten.select_scatter)
def unselected_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels = _without(named["self"], [named["dim"]])
    rest = [label for label in labels if label is not None]
    return Factors([labels, rest], [labels]) if "src" in named else Factors([labels], [rest] * len(results_of(node)))


@factors(aten.embedding)
def _embedding(node: Node, named: dict[str, Any]) -> Factors:
    labels = _dims(node)
    return Factors([[None, labels[-1]], labels[:-1]], [labels])


def _indexing(named: dict[str, Any]) -> tuple[Labels, list[Labels], Labels, list[Size]] | None:
    """For ``self[indices]``: the labels of self, of each index and of the result, and the result's shape."""
    indices, sizes = [x for x in named["indices"] if x is not None], value(named["self"]).shape
    if any(value(x).dtype in (torch.bool, torch.uint8) for x in indices):
        return None
    span, places = index_dims(named["indices"], len(sizes))
    spanned = torch.broadcast_shapes(*(value(x).shape for x in indices))
    shape = dict(zip(places, sizes)) | dict(zip(span, spanned))
    labels = range(len(span) + len(sizes) - len(indices))
    return places, [aligned(x, span, spanned) for x in indices], labels, [shape[dim] for dim in labels]


@factors(aten.index, aten._unsafe_index)
def _index(node: Node, named: dict[str, Any]) -> Factors | None:
    if not (found := _indexing(named)):
        return None
    table, indices, labels, _ = found
    return Factors([table, *indices], [labels])


@factors(aten.index_put, aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate)
def _index_put(node: Node, named: dict[str, Any]) -> Factors | None:
    if not (found := _indexing(named)):
        return None
    table, indices, labels, shape = found
    mask = [aligned(named["mask"], labels, shape)] if "mask" in named else []
    operands = [table, *mask, *indices, aligned(named["values"], labels, shape)]
    adds = named.get("accumulate", True) and value(node).dtype != torch.bool
    return Factors(operands, [table], SUM if adds else None, addend=0)


@factors(aten.searchsorted.Tensor, aten.bucketize.Tensor)
def _search(node: Node, named: dict[str, Any]) -> Factors | None:
    table = named.get("boundaries", named.get("sorted_sequence"))
    if value(table).ndim != 1 or table is named["self"]:
        return None
    return Factors([_dims(node) if x is named["self"] else [None] for x in tensor_operands(node)], [_dims(node)])
