"""The ``"cp"`` backend: what happens to each graph that Dynamo hands over."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, GraphModule

from cp_compile.budget import plan_memory
from cp_compile.comm.group import Group
from cp_compile.comm.mesh import find_group
from cp_compile.comm.state import start_heartbeat
from cp_compile.compat.autograd import in_backward
from cp_compile.compat.dynamo import is_compiling_autograd, recompile_unless, replace_default
from cp_compile.integrations import averaging
from cp_compile.kernels.choice import sdpa_backends
from cp_compile.options import resolve, split_options
from cp_compile.passes import aot, pipeline
from cp_compile.passes.job import Job, settings_for
from cp_compile.passes.sharding.rules.custom import EQUATIONS
from cp_compile.prefixes.call import SharingGraph
from cp_compile.prefixes.search import Search, find_source
from cp_compile.runtime.activity import Flops
from cp_compile.runtime.call import CompiledGraph
from cp_compile.runtime.packed import packing_of

#: Past its limit Dynamo runs a function eagerly, and so unsharded. Its own, 8, is soon reached after a graph break,
#: since all the functions under one decorator share it.
RECOMPILE_LIMIT = 64

# torch.compile has just looked us up. From here on, a rank that Dynamo keeps busy can say so.
start_heartbeat()
# Dynamo would skip a checkpoint whose body has side effects, as transformers' layers do, and all within it.
replace_default("skip_fwd_side_effects_in_bwd_under_checkpoint", True)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    if is_compiling_autograd():
        raise NotImplementedError(
            "cp_compile: the backward pass is compiled together with the forward pass, which rules out compiled "
            "autograd. Set torch._dynamo.config.compiled_autograd = False."
        )
    ours, theirs = split_options(mode, options or {})
    settings = settings_for(module, ours)
    group, ranks_per_node = find_group(settings.mesh)
    start_heartbeat()
    if group.size > 1 or settings.memory_budget:
        replace_default("recompile_limit", RECOMPILE_LIMIT)
    job = Job(module, list(inputs), settings, group, ranks_per_node)
    job.averages = group.size > 1 and averaging.is_offered(group)
    job.replays = settings.compiler == "inductor" and aot.is_set("triton.cudagraphs", theirs) and group.can_be_captured
    _add_guards(ours, job.device)

    pipeline.run_before_autograd(job)
    # A piece's real inputs may be sharded, or packed.
    with_budget = plan_memory(job)
    may_share = settings.share_prefixes and not job.convention.caches
    may_share = may_share and (job.is_piece or any(map(packing_of, inputs)) or find_source(job) is not None)
    search = Search(job) if may_share else None
    finish = functools.partial(_finish, inductors_options=theirs)
    return with_budget(SharingGraph(finish(job), job.convention, search, finish) if search else finish(job))


def _finish(job: Job, inductors_options: dict[str, Any]) -> Callable[..., Any]:
    compiled = _compile(job, inductors_options)
    if not (job.is_parallel or job.is_piece) and job.convention.is_dynamos:
        return compiled
    group = job.group if job.is_parallel else Group()
    work = (job.flops or Flops()).on_one_rank(group.size)
    return CompiledGraph(
        compiled, job.convention, group, job.device, job.program, job.settings, job.replays, averaging.averaged, work
    )


def _add_guards(ours: dict[str, Any], device: torch.device) -> None:
    def circumstances() -> tuple[Any, ...]:
        return resolve(ours), dist.group.WORLD and weakref.ref(dist.group.WORLD), averaging.teams()

    assumed = circumstances()
    recompile_unless(lambda: circumstances() == assumed, "cp_compile's settings changed")
    if device.type == "cuda":  # a checkpoint's second call comes from outside the context
        allowed = set(sdpa_backends())
        recompile_unless(lambda: in_backward() or set(sdpa_backends()) == allowed, "sdpa_kernel changed")


def _compile(job: Job, inductors_options: dict[str, Any]) -> Callable[..., Any]:
    def run_passes(joint: Graph) -> None:
        pipeline.run_after_autograd(joint, job)

    settings = job.settings
    if settings.compiler == "eager":
        return aot.without_inductor(job.module, job.inputs, run_passes)
    key = job.group, settings.strict, settings.chunk_logits, job.convention.averaged, job.replays, EQUATIONS
    variant = job.prefix_keys, job.memory_plan
    return aot.with_inductor(job.module, job.inputs, run_passes, repr((key, variant)), inductors_options)
