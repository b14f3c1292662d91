"""The rules of matrix products."""

import torch
from torch.fx import Node

from cp_compile.ir.placement import REPLICATED, SUM
from cp_compile.passes.nodes import arguments, aten, results_of, tensor_operands, value, with_operands
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import equation
from cp_compile.passes.sharding.rule import Offer, declare, rule

equation(aten.mm, "m k, k n -> m n", is_costly=True)
equation(aten.bmm, "b m k, b k n -> b m n", is_costly=True)
equation(aten.addmm, "m k, k n -> m n", has_addend=True, is_costly=True)
equation(aten.baddbmm, "b m k, b k n -> b m n", has_addend=True, is_costly=True)
equation(aten.mv, "m k, k -> m")
equation(aten.dot, "k, k ->")

#: By the ranks of a grouped product's operands: where each of them, and each result, has its rows.
GROUPED_DIMS: dict[tuple[int, ...], tuple[list[int | None], list[int | None]]] = {
    (2, 3, 1): ([0, None, None], [0]),  # rows times weights
    (2, 2, 1): ([1, 0, None], [None]),  # the gradient of the weights
    (2, 3, 1, 2): ([0, None, None, 0], [0, None]),  # both gradients
}


@rule(
    aten._grouped_mm,
    "transformers::grouped_mm_fallback",
    "transformers::grouped_mm_fallback_backward",
    needs_entries=True,
)
def _grouped_product(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """Consecutive rows go to one expert. A rank finds the borders between experts among its own rows."""
    operands, results = tensor_operands(node), results_of(node)
    ndims = [value(x).ndim for x in operands]
    dims = GROUPED_DIMS.get(tuple(ndims))
    if not dims or len(dims[1]) != len(results):
        return None
    if dims[offer.is_result][offer.slot] != offer.shard.dim:
        return None
    inputs, outputs = ([None if dim is None else offer.shard.at(dim) for dim in side] for side in dims)

    def emit(build: ShardBuilder, local: list[Node]) -> Node:
        positions = build.positions(offer.shard, results[0].device)
        borders = build(aten.searchsorted.Tensor, positions, build.cast(local[2], torch.int64))
        matrices = [build.ordered_like(x, value(old)) for x, old in zip(local[:2], operands)]  # for alignment
        args, kwargs = with_operands(node, [*matrices, build.cast(borders, value(operands[2]).dtype), *local[3:]])
        return build(node.target, *args, **kwargs)

    return OpStrategy(inputs, [x or SUM for x in outputs], emit)


declare(aten._grouped_mm, is_costly=True)


@rule("torch_nn::_linear_cross_entropy_batch_chunked", is_costly=True)
def _linear_cross_entropy(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """It gives the loss and its three gradients. Each rank sums over its own rows, and a mean divides by all."""
    named, shard = arguments(node), offer.shard
    if offer.is_result or offer.slot != 0 or shard.dim != 0 or value(named["target"]).ndim != 1:
        return None

    def emit(build: ShardBuilder, operands: list[Node]) -> list[Node]:
        local = dict(zip(named, with_operands(node, operands)[0]))
        target = local["target"]
        sums = build(node.target, *(local | {"target": build.take(target, shard), "reduction": "sum"}).values())
        results = [build.item(sums, number) for number in range(4)]
        if named["reduction"] == "sum":
            return results
        counts = build(aten.ne.Scalar, target, named["ignore_index"])
        if local["weight"] is not None:
            classes = build(aten.mul.Tensor, target, counts)
            counts = build(aten.mul.Tensor, build(aten.index.Tensor, local["weight"], [classes]), counts)
        total = build(aten.sum.default, counts)
        nonzero = build(aten.add.Tensor, total, build(aten.eq.Scalar, total, 0))  # with no target, only the loss is NaN
        return [build(aten.div.Tensor, x, nonzero if number else total) for number, x in enumerate(results)]

    others = [REPLICATED] * (len(tensor_operands(node)) - 1)
    return OpStrategy([shard, *others], [SUM, shard if named["compute_input_grad"] else REPLICATED, SUM, SUM], emit)
