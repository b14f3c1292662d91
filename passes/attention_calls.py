"""Finds the attention ops of a joint graph, and pairs each forward node with its backward nodes."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from cp_compile.attention import ops as attention_ops
from cp_compile.passes.nodes import arguments, view_source

ATTENTION = (attention_ops.attention, attention_ops.attention_backward)


def forward_of(backward: Node) -> Node:
    return view_source(arguments(backward)["lse"]).args[0]


def attention_calls(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each forward node, with its backward nodes."""
    backwards = graph.find_nodes(op="call_function", target=attention_ops.attention_backward)
    for forward in graph.find_nodes(op="call_function", target=attention_ops.attention):
        yield forward, [node for node in backwards if forward_of(node) is forward]
