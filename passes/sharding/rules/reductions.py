"""The rules of reductions and scans."""

import math
from typing import Any

import torch
from torch.fx import Node

from cp_compile import ops
from cp_compile.ir.placement import REPLICATED, SUM, Partial
from cp_compile.passes.nodes import arguments, aten, packet, reduced_dims, results_of, value
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import Factors, dims_except, dims_of, factors
from cp_compile.passes.sharding.rule import Offer, rule
from cp_compile.passes.sharding.rules.indexing import along_dim

_COMBINED: dict[Any, str] = {aten.sum: "sum", aten.amax: "max", aten.amin: "min", aten.any: "max", aten.prod: "prod"}
_COMBINED |= {aten.max.default: "max", aten.min.default: "min"}


@factors(*_COMBINED, aten.logsumexp, aten.kthvalue, aten.median.dim)
def kept_dims(node: Node, named: dict[str, Any]) -> Factors:
    labels, dims, results = dims_of(node.args[0]), reduced_dims(node), results_of(node)
    kept = dims_except(node.args[0], dims)
    if results[0].ndim < len(labels):
        kept = [label for label in kept if label is not None]
    op = _COMBINED.get(node.target) or _COMBINED.get(packet(node))
    return Factors([labels], [kept] * len(results), Partial(op) if op else None)


@factors(aten.histc)
def _histogram(node: Node, named: dict[str, Any]) -> Factors | None:
    """With no range given, the bins would depend on the shard."""
    return Factors([dims_of(named["self"])], [[None]], SUM) if named["min"] != named["max"] else None


def _is_reduced(node: Node, offer: Offer) -> bool:
    return not offer.is_result and offer.shard.dim in reduced_dims(node)


@rule(aten.mean, aten.var, aten.var_mean)
def _moments(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """The variance is taken about the global mean, which is as stable as on one device."""
    if not _is_reduced(node, offer) or value(node.args[0]).is_complex():
        return kept_dims(node, offer, sharding)
    dims, result, op = reduced_dims(node), results_of(node)[0], packet(node)
    count, correction = (math.prod(value(node.args[0]).shape[dim] for dim in dims), arguments(node).get("correction"))

    def emit(build: ShardBuilder, operands: list[Node]) -> Node | list[Node]:
        def share(x: Node, correction: float = 0) -> Node:
            divisor = build(aten.sub.Tensor, build.full([], count, value(x)), correction)
            return build(aten.div.Tensor, build(aten.sum.dim_IntList, x, dims, True), divisor)

        def finished(x: Node) -> Node:
            return build.cast(build.reshape(x, result.shape), result.dtype)

        x = build.cast(operands[0], torch.promote_types(result.dtype, torch.float32))
        if op is aten.mean:
            return finished(share(x))
        mean = build.all_reduce(share(x), "sum")
        centred = build(aten.sub.Tensor, x, mean)
        variance = finished(share(build(aten.mul.Tensor, centred, centred), 1 if correction is None else correction))
        return variance if op is aten.var else [variance, finished(mean)]

    return OpStrategy([offer.shard], [SUM, None], emit, communicates=op is not aten.mean)


@rule(aten.argmax, aten.argmin, aten.max.dim, aten.min.dim)
def _extremum(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """The index is the first position that holds the global extreme."""
    if not _is_reduced(node, offer):
        return kept_dims(node, offer, sharding)
    shard, source, dims = offer.shard, value(node.args[0]), reduced_dims(node)
    if len(dims) > 1 or sharding.has_empty_shard(shard.layout):
        return None
    op, results = "max" if "max" in str(node.target) else "min", results_of(node)

    def emit(build: ShardBuilder, operands: list[Node]) -> Node | list[Node]:
        (x,) = operands
        extreme = build.all_reduce(build(getattr(aten, f"a{op}").default, x, dims, True), op)
        found = build(aten.bitwise_or.Tensor, build(aten.eq.Tensor, x, extreme), build(aten.ne.Tensor, x, x))
        positions = build.positions(shard, source.device)
        positions = build.reshape(positions, [*value(positions).shape] + [1] * (source.ndim - 1 - shard.dim))
        candidates = build(aten.where.self, found, positions, build.full([], 2**62, value(positions)))
        index = build.reshape(build(aten.amin.default, candidates, dims), results[0].shape)
        return index if len(results) == 1 else [build.reshape(extreme, results[0].shape), index]

    first_position = Partial("min")
    placements = [first_position] if len(results) == 1 else [REPLICATED, first_position]
    return OpStrategy([shard], placements, emit, communicates=True)


@rule(aten.cumsum, aten.cumprod, aten.logcumsumexp)
def _scan(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    shard, result = offer.shard, value(node)
    if shard.dim != arguments(node)["dim"] % result.ndim:
        return along_dim(node, offer, sharding)
    if not shard.is_plain or (offer.is_result and not result.is_floating_point()):
        return None  # positions counted from replicated integers are cheaper replicated

    def emit(build: ShardBuilder, operands: list[Node]) -> Node:
        return build.collective(ops.scan, build.cast(operands[0], result.dtype), shard.encode(), packet(node).__name__)

    return OpStrategy([shard], [shard], emit, communicates=True)
