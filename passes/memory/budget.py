"""The passes behind ``memory_budget``: what each plan would need, and the rewriting for the chosen one."""

import itertools

from torch.fx import Graph

from cp_compile.comm.group import Group
from cp_compile.compat.aot import recomputed_by_partitioner
from cp_compile.ir.footprint import PLANS
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.job import Job
from cp_compile.passes.memory.chunking import drop_shape_readers
from cp_compile.passes.memory.footprint import Sizes, footprint
from cp_compile.passes.memory.rewriting import Rewriting
from cp_compile.passes.memory.schedule import Scheduler, chosen_stretches
from cp_compile.passes.memory.stretches import Stretches
from cp_compile.passes.memory.workspace import budgeted_spec
from cp_compile.passes.nodes import arguments
from cp_compile.passes.reports import report_fallbacks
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
    repeated = recomputed_by_partitioner(graph, {*communicating, *(x for x in graph.nodes if x.target in ATTENTION)})
    fuses, job.footprints = job.settings.compiler == "inductor", []
    for (share, is_tiled), plans in itertools.groupby(PLANS, lambda plan: plan[:2]):
        chosen = chosen_stretches(stretches, share) if share or job.settings.memory_budget else []
        scheduler = Scheduler(stretches, chosen, is_tiled, repeated)
        job.footprints += [footprint(scheduler.schedule(x), stretches, sizes, is_tiled, fuses) for x in plans]


def follow_memory_plan(graph: Graph, job: Job) -> None:
    plan = job.memory_plan
    assert plan is not None
    for node in graph.nodes:
        if node.target in ATTENTION:
            spec = budgeted_spec(node, job.group.size, plan.is_tiled)
            node.update_arg(list(arguments(node)).index("spec"), spec.to_text())
    stretches = _stretches(graph, job)
    if chosen := chosen_stretches(stretches, plan.recomputed):
        schedule = Scheduler(stretches, chosen, plan.is_tiled).schedule(plan)
        Rewriting(stretches, job.settings.compiler == "inductor").run(schedule)
        if job.group.size > 1:
            propagate(graph, job)
            keep_outputs_sharded(graph, job)
            report_fallbacks(graph, job)
