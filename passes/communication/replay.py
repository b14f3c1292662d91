"""Lets CUDA graphs capture attention and the collectives, wherever the host has nothing to decide."""

from torch.fx import Graph, Node

from cp_compile.attention import masking
from cp_compile.attention.decoding import decode
from cp_compile.ir.spec import Spec
from cp_compile.ops.library import replayable
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments


def allow_replay(graph: Graph, job: Job) -> None:
    """Inductor cuts its CUDA graphs around the ops that are left as they are."""
    for node in graph.nodes:
        if (twin := replayable(node.target)) and _needs_no_host(node):
            node.target = twin


def _needs_no_host(node: Node) -> bool:
    """Attention's tiles must follow from sizes alone, for each set of which Inductor records a graph."""
    if node.target is decode:
        return not arguments(node)["caches"]
    if node.target not in ATTENTION:
        return True
    spec = Spec.from_text(arguments(node)["spec"])
    return not (masking.split(spec.score).operands or spec.listed)
