"""Notes on each node what ``sdpa_kernel`` allows there. The backward pass runs outside that context."""

from torch.fx import Graph, GraphModule, Node

from cp_compile.compat.dynamo import SETS_SDPA_BACKENDS
from cp_compile.kernels.choice import sdpa_backends
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import name_of

_KEY = "cp_compile.sdpa_backends"


def note_sdpa_backends(_: Graph, job: Job) -> None:
    _note(job.module, sdpa_backends())


def _note(module: GraphModule, backends: tuple[str, ...], order: tuple[str, ...] | None = None) -> None:
    """`backends` are those allowed at the graph's start, the preferred first."""
    order = order or backends
    for node in module.graph.nodes:
        if name_of(node) == SETS_SDPA_BACKENDS:
            backends, sets_priority = tuple(x.args[0] for x in node.args[0]), node.args[1]
            order = tuple(dict.fromkeys((*backends, *order) if sets_priority else (*order, *backends)))
            backends = tuple(name for name in order if name in backends)
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target, None), GraphModule):
            _note(body, backends, order)
        node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: backends}


def sdpa_backends_at(node: Node) -> tuple[str, ...]:
    return node.meta.get("custom", {}).get(_KEY, ())
