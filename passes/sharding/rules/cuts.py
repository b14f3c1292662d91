"""The rules of ops that cut a sequence or join sequences. They derive a layout and move nothing."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import SUM
from cp_compile.ir.sizes import Size, as_sympy, nominal, same
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import arguments, aten, first_entry, prims, results_of, value, values, view_source
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import Offer, rule
from cp_compile.passes.sharding.rules.indexing import along_dim, unpadded_dims, unselected_dims


def _is_along(node: Node, offer: Offer) -> bool:
    return bool(offer.shard.dim == arguments(node)["dim"] % value(results_of(node)[0]).ndim)


def _local_range(layout: Layout, start: Size, stop: Size, sharding: Sharding) -> tuple[Size, Size]:
    """Where this rank stores its part of ``sequence[start:stop]``."""
    first = layout.cut(0, start).size(sharding.group.rank)
    return first, first + layout.cut(start, stop).size(sharding.group.rank)


def _as_one_sequence(shard: Shard) -> Layout | None:
    """The layout of all the dimension, as of a flattened batch, if it has one that can be cut."""
    return shard.flattened().layout if shard.is_ordered and isinstance(as_sympy(shard.outer), int) else None


def widened(piece: Layout, start: Size, length: Size, sharding: Sharding) -> Layout:
    """A layout of `length` tokens that has `piece` at `start`."""
    stop = start + piece.length
    known = [layout for layout in sharding.layouts if same(layout.length, length)]
    for row in sharding.layouts:
        sizes = as_sympy(length), as_sympy(row.length)
        if all(isinstance(size, int) for size in sizes) and 0 < row.length < length and length % row.length == 0:
            known += [Layout.join([row] * (length // row.length))] if sharding.is_long(row.length) else []
    for layout in known:
        if layout.cut(start, stop) == piece:
            return layout
    before, after = (
        sharding.zigzag(size) if sharding.is_long(size) else Layout.of([(owner, size)])
        for owner, size in ((piece.owners[0], start), (piece.owners[-1], length - stop))
    )
    return Layout.join([before, piece, after])


def _joined_layout(offer: Offer, starts: Sequence[Size | None], length: Size, sharding: Sharding) -> Layout:
    """The layout of a result that holds operand i at ``starts[i]``, or is like it if that is None."""
    start = None if offer.is_result else starts[offer.slot]
    return offer.shard.layout if start is None else widened(offer.shard.layout, start, length, sharding)


@rule(aten.slice, only_moves=True)
def _slice(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    if not _is_along(node, offer):
        return along_dim(node, offer, sharding)
    size, kept = value(named["self"]).shape[shard.dim], value(node).shape[shard.dim]
    if same(size, kept):
        return OpStrategy([shard], [shard], lambda build, xs: xs[0])
    layout = _as_one_sequence(shard)
    if layout is None or (offer.is_result and not shard.is_plain) or named["step"] != 1 or same(kept, 0):
        return None
    start = first_entry(named["start"], size)
    if offer.is_result:
        # Most of a computed tensor is worth computing in shards; a piece of a stored table is just read.
        if view_source(node).op == "placeholder" or 2 * nominal(kept) < nominal(size):
            return None
        layout = widened(layout, start, size, sharding)
        shard = Shard(shard.dim, layout)
    bounds = _local_range(layout, start, start + kept, sharding)
    result = Shard(shard.dim, layout.cut(start, start + kept))
    return OpStrategy([shard], [result], lambda build, xs: build(aten.slice.Tensor, xs[0], shard.dim, *bounds))


@rule(aten.split, aten.split_with_sizes)
def _split(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    shard = offer.shard
    if not _is_along(node, offer):
        return along_dim(node, offer, sharding)
    if offer.is_result or (layout := _as_one_sequence(shard)) is None:
        return None
    stops = itertools.accumulate((x.shape[shard.dim] for x in results_of(node)), operator.add, initial=0)
    parts = [layout.cut(start, stop) for start, stop in itertools.pairwise(stops)]
    sizes = [part.size(sharding.group.rank) for part in parts]
    results = [Shard(shard.dim, part) for part in parts]
    return OpStrategy([shard], results, lambda build, xs: build(aten.split_with_sizes.default, xs[0], sizes, shard.dim))


@rule(aten.select)
def _select(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """One token is a sum to which only its owner contributes."""
    named, shard, result = arguments(node), offer.shard, value(node)
    if offer.is_result or shard.dim != named["dim"] % (result.ndim + 1):
        return unselected_dims(node, offer, sharding)
    if not shard.is_plain:
        return None
    start = first_entry(named["index"], shard.layout.length)
    first, last = _local_range(shard.layout, start, start + 1, sharding)

    def emit(build: Builder, operands: list[Node]) -> Node:
        token = build(aten.slice.Tensor, operands[0], shard.dim, first, last)
        token = build.cast(token, torch.float32) if result.element_size() == 1 and result.is_floating_point() else token
        return build.cast(build(aten.sum.dim_IntList, token, [shard.dim]), result.dtype)

    return OpStrategy([shard], [SUM], emit)


@rule(aten.slice_scatter)
def _slice_scatter(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    if not _is_along(node, offer):
        return along_dim(node, offer, sharding)
    size, written = value(node).shape[shard.dim], value(named["src"]).shape[shard.dim]
    if same(size, written):
        return OpStrategy([shard, shard], [shard], lambda build, xs: build(aten.copy.default, *xs))
    if not shard.is_plain or named["step"] != 1 or same(written, 0):
        return None
    start = first_entry(named["start"], size)
    layout = _joined_layout(offer, [None, start], size, sharding)
    first, last = _local_range(layout, start, start + written, sharding)

    def emit(build: Builder, operands: list[Node]) -> Node:
        return build(aten.slice_scatter.default, *operands, shard.dim, first, last)

    target = Shard(shard.dim, layout)
    return OpStrategy([target, Shard(shard.dim, layout.cut(start, start + written))], [target], emit)


@rule(aten.cat)
def _cat(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    shard, parts = offer.shard, values(node.args[0])
    if not _is_along(node, offer):
        return along_dim(node, offer, sharding)
    own = _as_one_sequence(shard)
    if own is None or (offer.is_result and not shard.is_plain) or any(x.ndim != value(node).ndim for x in parts):
        return None
    stops = list(itertools.accumulate((x.shape[shard.dim] for x in parts), operator.add, initial=0))
    layout = _joined_layout(offer._replace(shard=Shard(shard.dim, own)), stops, stops[-1], sharding)
    operands = [Shard(shard.dim, layout.cut(start, stop)) for start, stop in itertools.pairwise(stops)]
    if not offer.is_result:
        operands[offer.slot] = shard  # which may be a flattened grid
    return OpStrategy(operands, [Shard(shard.dim, layout)])


@rule(prims.rev, aten.flip)
def _reverse(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    shard = offer.shard
    if shard.dim not in [dim % value(node).ndim for dim in node.args[1]]:
        return along_dim(node, offer, sharding)
    mirrored = Shard(shard.dim, shard.layout.reversed(), shard.outer)
    return OpStrategy([mirrored], [shard]) if offer.is_result else OpStrategy([shard], [mirrored])


@rule(aten.constant_pad_nd)
def _pad(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard, rank = arguments(node), offer.shard, sharding.group.rank
    if strategy := unpadded_dims(node, offer, sharding):
        return strategy
    pad, size = list(values(named["pad"])), value(named["self"]).shape[shard.dim]
    at = 2 * (value(node).ndim - 1 - shard.dim)
    left, right = pad[at : at + 2]
    if not shard.is_plain or left < 0 or right < 0:
        return None
    layout = _joined_layout(offer, [left], left + size + right, sharding)
    first, last = _local_range(layout, left, left + size, sharding)
    pad[at : at + 2] = first, layout.size(rank) - last
    operand, result = Shard(shard.dim, layout.cut(left, left + size)), Shard(shard.dim, layout)
    return OpStrategy([operand], [result], lambda build, xs: build(node.target, xs[0], pad, named["value"]))
