"""Checks what partitioning must leave true. A failure here is our own fault, found before it gives a wrong number."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import pytree
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import Placement
from cp_compile.passes.communication.ordering import COMMUNICATING
from cp_compile.passes.nodes import arguments, is_tensor, results_of, tensor_operands, value
from cp_compile.passes.sharding.decisions import Sharding


def _require(holds: bool, node: Node, fault: str) -> None:
    if not holds:
        raise AssertionError(f"cp_compile: {fault} at {node.format_node()}. This is a bug of ours; please report it.")


def _type(x: Tensor, shape: Sequence[Any] | None = None) -> tuple[Any, ...]:
    return x.dtype, *map(hint, x.shape if shape is None else shape)


def verify_placements(sharding: Sharding) -> None:
    """Each operand and result has a placement, and each shard spans its dimension."""
    for node, strategy in sharding.strategies.items():
        operands, results = [value(x) for x in tensor_operands(node)], results_of(node)
        _require(len(strategy.operands) == len(operands), node, "a rule placed the wrong number of operands")
        _require(len(strategy.results) >= len(results), node, "a rule placed too few results")
        for x, placement in (*zip(operands, strategy.operands), *zip(results, strategy.results)):
            if isinstance(placement, Shard) and x is not None:
                spans = _type(x) == _type(x, placement.shape(x.shape, None))
                _require(spans, node, "a shard does not span its dimension")


def verify_edges(
    graph: Graph,
    sharding: Sharding,
    old_operands: Mapping[Node, Sequence[Node]],
    local: Mapping[tuple[Node, Placement], Node],
) -> None:
    """`local` has the node that holds each old value in each placement."""
    for (old, placement), new in local.items():
        replicated = value(old)
        shape = placement.shape(replicated.shape, sharding.group.rank) if isinstance(placement, Shard) else None
        _require(
            _type(value(new)) == _type(replicated, shape), old, "a local value does not have its placement's shape"
        )
    for node in filter(old_operands.__contains__, graph.nodes):
        _require(not (is_tensor(node) and sharding.is_anchored(node)), node, "sharded work also runs replicated")
        for old, new in zip(old_operands[node], tensor_operands(node), strict=True):
            placement = sharding.placement(old)
            is_part = placement is not None and new is local.get((old, placement))
            _require(not is_part, node, "an op that was not partitioned reads one rank's part")
            keeps_shape = _type(value(new)) == _type(value(old)) or old.target is ops.probe  # which may give a shard
            _require(keeps_shape, node, "an operand has changed its shape")


def collective_sequence(graph: Graph) -> list[tuple[Any, ...]]:
    """The collectives in order, with all that shapes their messages. It must be the same on every rank."""

    def describe(x: Any, is_replicated: bool) -> Any:
        x = value(x)
        if isinstance(x, Tensor):
            return _type(x) if is_replicated else (x.dtype, x.ndim)
        return x if x is None else hint(x)

    sequence = []
    for node in graph.nodes:
        if node.target in COMMUNICATING and (named := arguments(node))["group"]:
            is_reduction = node.target in (ops.all_reduce, ops.start_sum, ops.finish_sum)
            shared = pytree.tree_leaves([x for name, x in named.items() if name != "rank"])
            sequence.append((str(node.target), *(describe(x, is_reduction) for x in shared)))
    return sequence
