"""The rules of the ops that save memory: a subgraph that runs a few rows at a time, and copies on the host."""

from torch.fx import Node

from cp_compile import ops
from cp_compile.ir.placement import REPLICATED, SUM
from cp_compile.ops.chunked import BY_TOKEN
from cp_compile.passes.nodes import arguments, results_of, tensor_operands, value, with_operands
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import Offer, rule


@rule("cp_compile::by_rows", is_costly=True)
def _by_rows(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    operands = [shard] * len(named["rows"]) + [REPLICATED] * len(named["shared"]) + [shard] * len(named["triggers"])
    results = [*(shard if kind in BY_TOKEN else SUM for kind in named["kinds"]), REPLICATED]
    if shard.dim != value(named["rows"][0]).ndim - 2:
        return None
    if (results if offer.is_result else operands)[offer.slot] is not shard:
        return None

    def emit(build: ShardBuilder, local: list[Node]) -> Node:
        return build(node.target, *with_operands(node, local)[0][:-2], build.group.name, None)

    return OpStrategy(operands, results, emit if named["triggers"] else None)


@rule(*ops.OFFLOADS, *ops.RELOADS)
def _transfer(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """Each rank moves its own shard."""
    shard, count = offer.shard, len(tensor_operands(node))
    operands = [shard, REPLICATED] if node.target is ops.start_reload else [shard] * count
    return None if offer.is_result else OpStrategy(operands, [shard] * (len(results_of(node)) - 1) + [REPLICATED])
