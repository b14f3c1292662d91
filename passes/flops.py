"""Counts the FLOPs of products and convolutions, and how many of a graph's are sharded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.flop_counter import flop_registry

from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import pytree, real_tensors
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import aten, packet, source_line, value, values
from cp_compile.runtime.activity import Flops

#: The key under which a node that runs a subgraph notes the FLOPs within.
SUBGRAPH_FLOPS = "cp_compile_flops"
#: Ops that torch's table lacks, with one that it has and that takes the same tensors.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


def flops_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Of one call. It reads only the tensors' shapes."""
    kind: Any = getattr(op, "overloadpacket", None)
    if "grouped_mm" in getattr(kind, "__name__", ""):
        return 2 * args[0].numel() * args[1].shape[-1] * len(pytree.tree_leaves(result))
    formula = flop_registry.get(_COUNTED_AS.get(kind, kind))
    return formula(*args, **kwargs, out_val=result) if formula else 0


def node_flops(node: Node) -> int:
    """At the sizes of the call being compiled."""

    def sized(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty(list(map(hint, x.shape)), device="meta")
        return hint(x) if isinstance(x, torch.SymInt) else x

    if packet(node) not in flop_registry and "grouped_mm" not in str(node.target):
        return node.meta.get(SUBGRAPH_FLOPS, 0)
    with real_tensors():
        call = pytree.tree_map(sized, (list(values(node.args)), dict(values(node.kwargs)), value(node)))
    return flops_of(node.target, *call)


def count_flops(graph: Graph, job: Job) -> None:
    """Only the first trace counts, since no other is sure to run."""
    if job.flops is None:
        job.flops = Flops()
        for node in graph.nodes:
            strategy = job.sharding.strategies.get(node)
            if flops := node.users and node_flops(node):
                job.flops.add(flops, None if strategy and strategy.shards else source_line(node))
