"""The rules of ops that work entry by entry. Any op with ATen's tag ``pointwise`` is one."""

from typing import Any

from torch.fx import Node

from cp_compile import ops
from cp_compile.compat.distributed import FUNCTIONAL_COLLECTIVES, shares_only_this_rank
from cp_compile.ir.sizes import same
from cp_compile.passes.nodes import SIZE_QUERIES, aten, prims, results_of, tensor_operands, value
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import Factors, aligned, dims_of, factors
from cp_compile.passes.sharding.rule import Offer, declare, rule


@factors(
    *(aten.expand, aten.copy, aten.alias, aten.detach, aten.clone, aten._to_copy, aten._conj),
    *(aten.full, aten.fill, aten.zero, aten.empty, aten.empty_permuted, aten.floor_divide, aten.complex, aten.polar),
    *(aten.full_like, aten.empty_like),
    *(prims.convert_element_type, prims.device_put, ops.uniform),
)
def pointwise(node: Node, named: dict[str, Any]) -> Factors:
    results = results_of(node)
    labels = dims_of(results[0])
    return Factors([aligned(x, labels, results[0].shape) for x in tensor_operands(node)], [labels] * len(results))


declare(aten.alias, aten.clone, prims.convert_element_type, summands=1, only_moves=True)
declare(aten.neg, aten.mul, summands=1)
declare(aten.add, summands=2)
declare(aten.copy_, exposes_operand=True)
declare(*SIZE_QUERIES, aten._assert_tensor_metadata, reads_values=False)


@rule(*FUNCTIONAL_COLLECTIVES)
def _crossing_collective(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """A collective of tensor parallelism, among ranks that hold the same tokens. Two of them cut dimension 0."""
    if len(node.args) > 1 and not shares_only_this_rank(node.args[-1], sharding.group.name):
        return None
    is_cut = offer.shard.dim == 0 and not same(value(node).shape[0], value(node.args[0]).shape[0])
    return None if is_cut else OpStrategy([offer.shard], [offer.shard])
