"""The rules of the marker ops, which name a sequence where no attention does."""

from torch.fx import Node

from cp_compile import ops
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import REPLICATED, is_ordered_shard
from cp_compile.passes.nodes import aten, value, values
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import declare


def _boundary(node: Node, sharding: Sharding) -> OpStrategy:
    """The local side of a marker is an ordinary tensor, which partitioning must leave as it is."""
    dim, outer, length, ranks = values(node.args[1:5])
    shard = BoundaryShard(dim, outer).shard(length, ranks)
    operand, result = (shard, REPLICATED) if node.target is ops.to_local else (REPLICATED, shard)
    return OpStrategy([operand], [result], lambda build, xs: xs[0])


def _named_axis(node: Node, sharding: Sharding) -> OpStrategy:
    dim, held = node.args[1], next(iter(sharding.shards_for_readers(node.args[0])), REPLICATED)
    length = value(node).shape[dim]
    if not sharding.is_long(length):
        return OpStrategy([REPLICATED], [REPLICATED], lambda build, xs: xs[0])
    shard = held if is_ordered_shard(held) else Shard(dim, sharding.zigzag(length))
    return OpStrategy([shard], [shard], lambda build, xs: build(aten.clone.default, xs[0]))


declare(ops.to_local, seed=_boundary)
declare(ops.from_local, seed=_boundary, is_costly=True)
declare(ops.sequence_axis, seed=_named_axis, is_costly=True)
declare(ops.pack_rows, ops.unpack_rows, seed=lambda *_: None)  # they are gone by then, but the passes must run
declare(ops.probe, exposes_operand=True)
