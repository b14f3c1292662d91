"""Computes the few real values that a dry run needs, such as those behind a mask."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import pytree
from cp_compile.passes.nodes import value

#: The largest tensor that is really computed, to learn a mask's values.
_MOST_ENTRIES = 1 << 28


class Evaluator:
    """The real value of a node, on the CPU, if it is small and follows from known inputs. Otherwise None."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self._values = dict(itertools.zip_longest(graph.find_nodes(op="placeholder"), inputs))

    def __call__(self, wanted: Node) -> Any:
        needed = {wanted}
        for node in reversed(self._graph.nodes):
            if node in needed and node not in self._values:
                if self._is_cheap(node):
                    needed.update(node.all_input_nodes)
                else:
                    self._values[node] = None
        for node in self._graph.nodes:
            if node in needed and node not in self._values:
                known = all(self._values[x] is not None for x in node.all_input_nodes)
                self._values[node] = self._compute(node) if known else None
        return self._values[wanted]

    @staticmethod
    def _is_cheap(node: Node) -> bool:
        fakes = [x for x in pytree.tree_leaves(value(node)) if isinstance(x, Tensor)]
        is_small = all(hint(x.numel()) <= _MOST_ENTRIES and not x.requires_grad for x in fakes)
        return (
            is_small
            and node.op.startswith("call_")
            and (node.target is ops.halo_index or "cp_compile" not in str(node.target))
        )

    def _compute(self, node: Node) -> Any:
        def on_cpu(x: Any) -> Any:
            x = self._values[x] if isinstance(x, Node) else x
            return torch.device("cpu") if isinstance(x, torch.device) else x.cpu() if isinstance(x, Tensor) else x

        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), on_cpu)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)
