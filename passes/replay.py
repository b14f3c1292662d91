"""Lets CUDA graphs capture attention and the collectives, wherever the host has nothing to decide."""

from __future__ import annotations

from torch.fx import Graph, Node

from cp_compile.attention import masking
from cp_compile.attention.spec import Spec
from cp_compile.ops import replayable
from cp_compile.passes.nodes import arguments
from cp_compile.passes.ordering import ATTENTION


def allow_replay(graph: Graph) -> None:
    """Inductor cuts its CUDA graphs around the ops that are left as they are."""
    for node in graph.nodes:
        if (twin := replayable(node.target)) and (node.target not in ATTENTION or _has_fixed_plan(node)):
            node.target = twin


def _has_fixed_plan(node: Node) -> bool:
    """Whether the tiles follow from sizes alone, for each set of which Inductor records a graph."""
    return not masking.split(Spec.from_text(arguments(node)["spec"]).score).operands
