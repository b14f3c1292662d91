"""The ``"cp"`` backend: what happens to each graph that Dynamo hands over."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.fx import Graph, GraphModule

from cp_compile import averaging, compiler, roll_call
from cp_compile import torch_internals as internals
from cp_compile.collectives import Group
from cp_compile.errors import FallbackError, warn_once
from cp_compile.job import Job, all_nodes, device_of, settings_for
from cp_compile.mesh import find_group
from cp_compile.options import is_ours, parse, resolve, unknown_option
from cp_compile.passes import boundaries
from cp_compile.passes.capture.scores import name_of
from cp_compile.passes.custom_rules import EQUATIONS
from cp_compile.passes.nodes import source_line
from cp_compile.passes.pipeline import Pipeline
from cp_compile.runtime import CompiledGraph

_HEAVY = (
    "linear",
    "matmul",
    "bmm",
    "einsum",
    "addmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "flex_attention",
    "scaled_dot_product_attention",
)

# torch.compile has just looked us up. From here on, a rank that Dynamo keeps busy can say so.
roll_call.attend()


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    if internals.is_compiling_autograd():
        raise NotImplementedError(
            "cp_compile: the backward pass is compiled together with the forward pass, which rules out compiled "
            "autograd. Set torch._dynamo.config.compiled_autograd = False."
        )
    ours, theirs = _split_options(mode, options or {})
    settings = settings_for(module, ours)
    device = device_of(module.graph)
    group, ranks_per_node = find_group(settings.mesh)
    roll_call.attend()

    def circumstances() -> tuple[Any, ...]:
        return resolve(ours), dist.group.WORLD and weakref.ref(dist.group.WORLD), averaging.teams()

    assumed = circumstances()
    internals.recompile_unless(lambda: circumstances() == assumed, "cp_compile's settings changed")
    if device.type == "cuda":  # a checkpoint's second call comes from outside the context
        allowed = set(internals.sdpa_backends())
        internals.recompile_unless(
            lambda: internals.in_backward() or set(internals.sdpa_backends()) == allowed, "sdpa_kernel changed"
        )

    job = Job(module, list(inputs), settings, group, ranks_per_node)
    replays = settings.compiler == "inductor" and compiler.is_set("triton.cudagraphs", theirs) and group.can_be_captured
    if job.is_parallel and averaging.is_offered(group):
        job.defer_sums()
    formulas = job.return_formulas()
    output_count = len(boundaries.outputs_of(module.graph))
    program, first_look = job.fingerprint() if job.is_parallel else 0, job.pipeline()
    if job.is_parallel:
        internals.allow_guards_on_marked_sizes()
        # A first trace, forward only, finds the sharded outputs. It also reports fallbacks when the caches are warm.
        with boundaries.probed_outputs(module, forward_only=True):
            compiler.inspect(module, job.inputs, lambda joint: _run(first_look, joint, job, until="propagate"))
        boundaries.return_shards(module.graph, first_look.edges, group)
    module.recompile()

    def partition(joint: Graph) -> None:
        _run(job.pipeline(replays), joint, job)

    if settings.compiler == "eager":
        compiled = compiler.without_inductor(module, job.inputs, partition)
    else:
        compiled = compiler.with_inductor(
            module,
            job.inputs,
            partition,
            repr((group, settings.strict, settings.chunk_logits, job.averaged, replays, EQUATIONS)),
            theirs,
        )
    if group.size > 1:
        _warn_if_sharding_stops(job)
    if not (job.is_parallel or formulas or any(x.is_lazy for x in job.signature)):
        return compiled
    group = group if job.is_parallel else Group()
    return CompiledGraph(
        compiled,
        job.signature,
        job.averaged,
        first_look.edges,
        len(first_look.edges) == output_count,
        formulas,
        job.heads,
        group,
        job.device,
        program,
        settings,
        replays,
    )


def _split_options(mode: str | None, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and Inductor's."""
    ours = {name: x for name, x in options.items() if is_ours(name)}
    theirs = {name: x for name, x in options.items() if name not in ours}
    for name in theirs:
        if name.replace("-", "_") not in (known := internals.inductor_config.get_config_copy()):
            raise ValueError(unknown_option(name, known))
    return parse(ours), internals.inductor_options(mode, theirs)


def _run(pipeline: Pipeline, joint: Graph, job: Job, until: str | None = None) -> None:
    pipeline.run(joint, until)
    for fallback in pipeline.fallbacks:
        message = (
            f"{fallback.op} at {fallback.source} has no sharding rule along the sequence, "
            "so its input is gathered and it runs whole on every rank."
        )
        if job.settings.strict if fallback.strict is None else fallback.strict:
            raise FallbackError(f"cp_compile: {message} Set strict=False to allow that.")
        warn_once(f"{message} The result is right, but costs time and memory.", key=fallback.source)


def _warn_if_sharding_stops(job: Job) -> None:
    heavy = (node for node in all_nodes(job.module) if name_of(node) in _HEAVY)
    if not job.is_parallel and (node := next(heavy, None)):
        warn_once(
            f"found no attention to shard and no sharded input in the graph around {source_line(node)}, so it runs "
            "whole on every rank. If a graph break cuts it off from the attention, remove the break. If Dynamo skips "
            "a checkpoint around the attention, see docs/composing.md. Otherwise name the sequence with "
            "cp_compile.shard(x, dim)."
        )
    if job.is_parallel and internals.is_last_compile():
        warn_once(
            "this function has reached Dynamo's recompile limit. A call that needs one more compile will run "
            "whole on every rank. See why it recompiles with TORCH_LOGS=recompiles, or raise "
            "torch._dynamo.config.recompile_limit."
        )
