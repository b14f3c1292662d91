"""Rewrites ops that have no sharding rule into ones that do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from cp_compile.layout import dim_order
from cp_compile.passes.nodes import Builder, aten, is_dense, packet, value

Rewrite = Callable[[Builder, Node], Node | None]


def _empty(build: Builder, node: Node) -> Node | None:
    """Strides name global sizes, but their order holds for a shard too."""
    fake = value(node)
    if not is_dense(fake):
        return None
    return build(
        aten.empty_permuted.default, list(fake.shape), dim_order(fake), dtype=fake.dtype, device=fake.device
    )


_REWRITES: dict[Any, Rewrite] = {
    aten.new_empty_strided: _empty,
    aten.empty_strided: _empty,
}


def canonicalize(graph: Graph) -> None:
    build = Builder(graph)
    for node in list(graph.nodes):
        if rewrite := _REWRITES.get(packet(node)):
            with build.before(node):
                if new := rewrite(build, node):
                    node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
