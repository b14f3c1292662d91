"""The passes behind ``memory_budget``: what each plan would need, and the rewriting for the chosen one."""

import dataclasses

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from cp_compile.comm.group import Group
from cp_compile.compat.aot import recomputed_by_partitioner
from cp_compile.ir.footprint import PLANS
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.job import Job
from cp_compile.passes.memory.chunking import drop_shape_readers
from cp_compile.passes.memory.footprint import Sizes, footprint
from cp_compile.passes.memory.rewriting import Rewriting
from cp_compile.passes.memory.schedule import Tiling, op_by_op, recomputed_by
from cp_compile.passes.memory.stretches import Stretches
from cp_compile.passes.memory.workspace import head_groups
from cp_compile.passes.nodes import arguments, save
from cp_compile.passes.sharding.boundaries import keep_outputs_sharded
from cp_compile.passes.sharding.propagate import propagate, sharding_of


def _stretches(graph: Graph, job: Job) -> Stretches:
    """On one rank, the token-wise ops are those that two could share."""
    sharding = job.sharding if job.group.size > 1 else sharding_of(graph, Group("", 0, 2))
    drop_shape_readers(graph, [user for node in graph.nodes if node.op != "placeholder" for user in node.users])
    graph.eliminate_dead_code()
    return Stretches(graph, sharding)


def estimate_footprints(graph: Graph, job: Job) -> None:
    stretches = _stretches(graph, job)
    sharding, sizes = stretches.sharding, Sizes(stretches, job.group.size)
    communicating = [node for node, strategy in sharding.strategies.items() if strategy.communicates]
    recomputed = recomputed_by_partitioner(graph, {*communicating, *(x for x in graph.nodes if x.target in ATTENTION)})
    cheap = {x for x in recomputed if x not in stretches.stretch_of and not sharding.is_anchored(x)}
    tiling, job.footprints = Tiling(stretches, cheap), []
    for plan in PLANS:
        if plan.is_tiled:
            schedule = tiling.schedule(plan.offloaded)
        else:
            ours = recomputed_by(plan, stretches)
            schedule = op_by_op(stretches, recomputed - _saved_with(ours, stretches) | ours)
        job.footprints.append(footprint(schedule, stretches, sizes, plan.is_tiled, job.settings.compiler == "inductor"))


def _saved_with(recomputed: set[Node], stretches: Stretches) -> set[Node]:
    """The values that those of the same stretches are computed from."""
    touched = {stretches.stretch_of[node] for node in recomputed}
    return {node for node in stretches.saved if stretches.stretch_of.get(node) in touched}


def follow_memory_plan(graph: Graph, job: Job) -> None:
    plan = job.memory_plan
    assert plan is not None
    for node in graph.nodes:
        if node.target in ATTENTION:
            named, groups = arguments(node), head_groups(node, job.group.size) if plan.is_tiled else 1
            spec = dataclasses.replace(Spec.from_text(named["spec"]), head_groups=groups)
            node.update_arg(list(named).index("spec"), spec.to_text())
    if plan.is_tiled:
        stretches = _stretches(graph, job)
        Rewriting(stretches, job.settings.compiler == "inductor").run(Tiling(stretches).schedule(plan.offloaded))
        if job.group.size > 1:
            propagate(graph, job)
            keep_outputs_sharded(graph, job)
    elif plan.recomputed:
        stretches = _stretches(graph, job)
        recomputed = recomputed_by(plan, stretches)
        for node in recomputed:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", 0)
        for node in _saved_with(recomputed, stretches):
            save(node)
