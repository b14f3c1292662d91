"""Tells the user of work that is not divided among the ranks."""

from torch.fx import Graph, GraphModule, Node

from cp_compile.compat.autograd import follows_eager_attention
from cp_compile.compat.dynamo import is_last_compile
from cp_compile.errors import users_line
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, name_of, source_line
from cp_compile.passes.sharding.fallbacks import find_fallbacks
from cp_compile.runtime.provenance import provenance
from cp_compile.runtime.warnings import report, warn_once

_HEAVY: tuple[str, ...] = ("linear", "matmul", "bmm", "einsum", "addmm", "conv1d", "conv2d", "conv3d")
_HEAVY += ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "flex_attention", "scaled_dot_product_attention")


def report_fallbacks(graph: Graph, job: Job) -> None:
    job.fallbacks = find_fallbacks(graph, job.sharding)
    report_known_fallbacks(graph, job)


def report_known_fallbacks(_: Graph, job: Job) -> None:
    for fallback in job.fallbacks if not job.is_dry_run else ():
        message = (
            f"{fallback.op} at {fallback.source} has no sharding rule along the sequence, "
            "so its input is gathered and every rank does all of its work."
        )
        report(message, job.settings.strict if fallback.strict is None else fallback.strict, fallback.source)


def report_skipped_attention(_: Graph, job: Job) -> None:
    """Dynamo never tells of code that it skips, but autograd's record behind the graph's inputs does."""
    if follows_eager_attention(job.inputs, provenance().sharded_attention):
        report(
            f"attention ran outside the compiled graphs, ahead of {users_line()}, so every rank did all of its work. "
            "If Dynamo skips a checkpoint around it, call cp_compile.prepare(model) in the place of torch.compile. "
            "cp_compile.measure() names the lines.",
            job.settings.strict,
            key="skipped attention",
        )


def first_heavy_node(module: GraphModule) -> Node | None:
    return next((node for node in all_nodes(module) if name_of(node) in _HEAVY), None)


def warn_if_sharding_stops(_: Graph, job: Job) -> None:
    if not job.is_parallel and (node := first_heavy_node(job.module)):
        warn_once(
            f"found no attention to shard and no sharded input in the graph around {source_line(node)}, so every "
            "rank does all of its work. If a later graph shards its result, that ends with this call. Otherwise remove "
            "the graph break that cuts it off from the attention, or name the sequence with cp_compile.shard(x, dim)."
        )
    if job.is_parallel and is_last_compile():
        warn_once(
            "this function has reached Dynamo's recompile limit. A call that needs one more compile will run "
            "unsharded on every rank. See why it recompiles with TORCH_LOGS=recompiles, or raise "
            "torch._dynamo.config.recompile_limit."
        )
