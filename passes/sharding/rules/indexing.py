"""The rules of ops that index, sort, pad or repeat along dimensions other than the sharded one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.ir.placement import SUM
from cp_compile.ir.sizes import Size, exact_quotient, same, same_shape
from cp_compile.passes.nodes import arguments, aten, index_dims, results_of, tensor_operands, value, values
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import Factors, Labels, aligned, dims_except, dims_of, equation, factors
from cp_compile.passes.sharding.rule import Offer, rule

equation(aten.embedding, "_ w, ... -> ... w")


@factors(
    *(aten.cummax, aten.cummin, aten.sort, aten.topk),
    *(aten._softmax, aten._log_softmax, aten.gather, aten.scatter, aten.scatter_reduce),
    *(aten._softmax_backward_data, aten._log_softmax_backward_data),
)
def along_dim(node: Node, named: dict[str, Any]) -> Factors | None:
    """Ops that mix entries along ``dim`` alone."""
    tensors = [*map(value, tensor_operands(node)), *results_of(node)]
    if any(x.ndim != tensors[-1].ndim for x in tensors):
        return None
    dims = named["dims"] if "dims" in named else [named["dim"]]
    labels = _where_equal(dims_except(tensors[-1], dims), tensors)
    return Factors([labels] * len(tensor_operands(node)), [labels] * len(results_of(node)))


def _where_equal(labels: Labels, tensors: list[Any]) -> Labels:
    """An index may be shorter than what it indexes. If it is not, as with labels of their own, that becomes a guard."""

    def are_equal(first: Size, *others: Size) -> bool:
        return all(same(first, size) or guard_or_false(first == size) for size in others)

    by_dim = zip(labels, *(x.shape for x in tensors))
    return [label if label is not None and are_equal(*sizes) else None for label, *sizes in by_dim]


@rule(aten.scatter_add)
def _scatter_add(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """Along the sequence it counts or pools tokens into a table that every rank has."""
    named, shard = arguments(node), offer.shard
    if offer.is_result or offer.slot == 0 or shard.dim != named["dim"] % value(node).ndim:
        return along_dim(node, offer, sharding)
    return (
        OpStrategy([SUM, shard, shard], [SUM])
        if same_shape(value(named["index"]).shape, value(named["src"]).shape)
        else None
    )


@factors(aten.constant_pad_nd)
def unpadded_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels = dims_except(node, [-1 - i // 2 for i, width in enumerate(named["pad"]) if width != 0])
    return Factors([labels], [labels])


@rule(aten.repeat)
def _repeat(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """Each rank repeats its own tokens, so the copies are an outer factor of the result."""
    repeats, shard = values(node.args[1]), offer.shard
    skipped = len(repeats) - value(node.args[0]).ndim
    if not offer.is_result:
        dim = shard.dim + skipped
        return OpStrategy([shard], [dataclasses.replace(shard, dim=dim, outer=shard.outer * repeats[dim])])
    outer = exact_quotient(shard.outer, repeats[shard.dim])
    if shard.dim < skipped or outer is None:
        return None
    return OpStrategy([dataclasses.replace(shard, dim=shard.dim - skipped, outer=outer)], [shard])


@factors(aten.select, aten.unbind, aten.select_scatter)
def unselected_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels = dims_except(named["self"], [named["dim"]])
    rest = [label for label in labels if label is not None]
    return Factors([labels, rest], [labels]) if "src" in named else Factors([labels], [rest] * len(results_of(node)))


def has_mask(indices: Sequence[Node | None]) -> bool:
    return any(x is not None and value(x).dtype in (torch.bool, torch.uint8) for x in indices)


def _indexing(named: dict[str, Any]) -> tuple[Labels, list[Labels], Labels, list[Size]] | None:
    """For ``self[indices]``: the labels of self, of each index and of the result, and the result's shape."""
    indices, sizes = [x for x in named["indices"] if x is not None], value(named["self"]).shape
    if has_mask(indices):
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
def unindexed_dims(node: Node, named: dict[str, Any]) -> Factors | None:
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
    return Factors([dims_of(node) if x is named["self"] else [None] for x in tensor_operands(node)], [dims_of(node)])
