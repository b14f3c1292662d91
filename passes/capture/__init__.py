"""Turns every spelling of attention in a Dynamo graph into our op, before autograd decomposes it."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, GraphModule

from cp_compile import ops
from cp_compile.attention.ops import attention
from cp_compile.compat.dynamo import ENTERS_FORWARD_AD, INLINED_BODIES, without_saved_tensor_hooks
from cp_compile.passes.builder import Builder
from cp_compile.passes.capture import dtensor, flash, flex, handwritten, modules, sdpa
from cp_compile.passes.capture.site import Site
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import is_tensor, name_of
from cp_compile.recurrence.ops import recurrence

#: Functions that the matchers read, and whose first argument can be given by name.
_INPUT_FIRST = ("matmul", "bmm", "mm", "baddbmm", "softmax", "dropout", "transpose", "permute", "masked_scatter", "sub")


def capture(_: Graph, job: Job) -> None:
    with without_saved_tensor_hooks():  # an enclosing checkpoint must not count the fake ops that this runs
        found = _capture(job)
    job.is_parallel = found and job.group.size > 1


def _capture(job: Job) -> bool:
    """Returns whether the graph has attention, or another op that names a sequence."""
    found = False
    for body in _bodies(job.module):
        graph = body.graph
        if not any(map(is_tensor, graph.nodes)):
            continue
        if any(name_of(node) == ENTERS_FORWARD_AD for node in graph.nodes):
            continue  # our op has no forward-mode derivative
        for node in graph.nodes:
            if (
                node.op == "call_function"
                and not node.args
                and "input" in node.kwargs
                and name_of(node) in _INPUT_FIRST
            ):
                node.args, node.kwargs = (node.kwargs["input"],), {k: x for k, x in node.kwargs.items() if k != "input"}
        for rewrites in (
            (modules.expand, modules.expand_masked_scatter),
            (dtensor.capture, sdpa.capture, flex.capture, flash.capture, handwritten.capture),
        ):
            build = Builder(graph)
            for node in list(graph.nodes):
                with build.before(node):
                    any(rewrite(Site(node, build, job)) for rewrite in rewrites)
        found |= any(node.target in (attention, recurrence, ops.sequence_axis) for node in graph.nodes)
        body.recompile()
    return found


def _bodies(module: GraphModule) -> Iterator[GraphModule]:
    """The module and the subgraphs that end up inside it. Those of loops and conditions run replicated."""
    names: dict[str, None] = {}
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.invoke_subgraph:
            node.target, node.args = torch.ops.higher_order.wrap, (node.args[0], *node.args[2:])
        if node.op == "call_function" and node.target.__module__.startswith("torch.ops.higher_order"):
            inlined = node.target.name().startswith(INLINED_BODIES)
            names |= {x.target: None for x in node.all_input_nodes if inlined and x.op == "get_attr"}
    for name in names:
        if isinstance(body := getattr(module, name), GraphModule):
            yield from _bodies(body)
    yield module
