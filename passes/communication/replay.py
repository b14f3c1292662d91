"""Lets CUDA graphs capture attention and the collectives, wherever the host has nothing to decide."""

from torch.fx import Graph, Node

from cp_compile.attention import masking
from cp_compile.ir.spec import Spec
from cp_compile.ops.library import replayable
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments


def allow_replay(graph: Graph, job: Job) -> None:
    """Inductor cuts its CUDA graphs around the ops that are left as they are."""
    for node in graph.nodes:
        if (twin := replayable(node.target)) and (node.target not in ATTENTION or _has_fixed_plan(node)):
            node.target = twin


def _has_fixed_plan(node: Node) -> bool:
    """Whether the tiles follow from sizes alone, for each set of which Inductor records a graph."""
    spec = Spec.from_text(arguments(node)["spec"])
    return not (masking.split(spec.score).operands or spec.listed)
