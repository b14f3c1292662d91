"""The rules of functions that users, or we, have described with an equation."""

from torch.fx import Node

from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import SUM
from cp_compile.ops.opaque import OpaqueCall, TensorType, call_named, opaque, opaque_backward
from cp_compile.passes.nodes import arguments, aten, results_of, tensor_operands, value, with_operands
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import Factors, without_broadcasts
from cp_compile.passes.sharding.halos import Halo
from cp_compile.passes.sharding.rule import Offer, rule


def described(node: Node) -> tuple[OpaqueCall, list[TensorType], list[TensorType]]:
    """The call behind either op, and the types of the node's own operands and results."""
    named = arguments(node)
    call = call_named(named["key"])
    operands, results = list(call.operands), list(call.results)
    if node.target is opaque_backward:
        operands, results = operands + [results[i] for i in named["given"]], [operands[i] for i in named["wanted"]]
    return call, operands, results


@rule(opaque.name(), opaque_backward.name(), needs_entries=True)
def _opaque(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    call, operands, results = described(node)
    fakes = [*map(value, tensor_operands(node)), *results_of(node)]
    labels = without_broadcasts([x.labels for x in (*operands, *results)], fakes)
    label = labels[offer.slot + len(operands) * offer.is_result][offer.shard.dim]
    if str(label).startswith("_"):  # whole, but of any size
        return None
    strategy = Factors(labels[: len(operands)], labels[len(operands) :], SUM).strategy(offer, sharding)
    return _with_halo(node, strategy, *call.halo[str(label)]) if strategy and label in call.halo else strategy


def _with_halo(node: Node, strategy: OpStrategy, before: int, after: int) -> OpStrategy | None:
    """The function sees the true ends of the sequence, and pads them in its own way."""
    shard, inputs = strategy.shards[0], len(node.args[0])
    layout = shard.layout
    if not shard.is_plain or len(layout.stops) < 2 or layout.stops[0] < before:
        return None
    if layout.length - layout.stops[-2] < after:
        return None

    def halo(shard: Shard) -> Halo:
        return Halo(shard, shard, 1, before + after, before)

    def emit(build: ShardBuilder, operands: list[Node]) -> list[Node]:
        # Of what is fetched, this much lies beyond the sequence.
        front = before if layout.owners[0] == build.group.rank else 0
        back = after if layout.owners[-1] == build.group.rank else 0

        def between(x: Node, dim: int, start: int, stop: int) -> Node:
            return build(aten.slice.Tensor, x, dim, start, value(x).shape[dim] - stop)

        def widened(slot: int, x: Node, shard: Shard) -> Node:
            if slot < inputs:
                return between(halo(shard).fetch(build, x), shard.dim, front, back)
            return build.pad(halo(shard).add_joints(build, x), shard.dim, before - front, after - back)

        def narrowed(x: Node, shard: Shard) -> Node:
            if node.target is opaque_backward:
                return halo(shard).send_back(build, build.pad(x, shard.dim, front, back))
            return halo(shard).drop_joints(build, between(x, shard.dim, before - front, after - back))

        placed = enumerate(zip(operands, strategy.operands))
        local = [widened(slot, x, shard) if isinstance(shard, Shard) else x for slot, (x, shard) in placed]
        results = build(node.target, *with_operands(node, local)[0])
        items = [(build.item(results, number), shard) for number, shard in enumerate(strategy.results)]
        return [narrowed(x, shard) if isinstance(shard, Shard) else x for x, shard in items]

    return OpStrategy(strategy.operands, strategy.results, emit, communicates=True)
