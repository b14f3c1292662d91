"""Every pass, in order: on Dynamo's graph, and then on AOTAutograd's joint graph of forward and backward."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph

from cp_compile.compat.dynamo import allow_guards_on_marked_sizes, detach_graph, log_graph
from cp_compile.passes import aot, first_trace
from cp_compile.passes.aliasing import is_inference
from cp_compile.passes.caches.growing import take_out_caches
from cp_compile.passes.caches.written import find_written_caches
from cp_compile.passes.capture import capture
from cp_compile.passes.capture.backends import note_sdpa_backends
from cp_compile.passes.communication.gradients import defer_sums, overlap_sums, sink_readers
from cp_compile.passes.communication.ordering import bucket_reductions, chain_collectives
from cp_compile.passes.communication.replay import allow_replay
from cp_compile.passes.fingerprint import hash_program
from cp_compile.passes.flops import count_flops
from cp_compile.passes.inputs import take_inputs
from cp_compile.passes.job import Job
from cp_compile.passes.masks.crossing import return_formulas
from cp_compile.passes.masks.digests import share_digests
from cp_compile.passes.masks.lift import lift_masks
from cp_compile.passes.masks.lists import list_keys
from cp_compile.passes.memory.budget import estimate_footprints, follow_memory_plan
from cp_compile.passes.memory.chunking import chunk_logits
from cp_compile.passes.memory.heads import hoist_slices, postpone_logits
from cp_compile.passes.memory.overwritten import save_before_writes
from cp_compile.passes.memory.selection import fold_batches, tile_selections
from cp_compile.passes.nodes import all_nodes, name_of
from cp_compile.passes.prefixes.packing import pack_prefixes
from cp_compile.passes.reports import (
    report_fallbacks,
    report_known_fallbacks,
    report_skipped_attention,
    warn_if_sharding_stops,
)
from cp_compile.passes.sharding.boundaries import classify_outputs, keep_outputs_sharded, probed_outputs, return_shards
from cp_compile.passes.sharding.canonical import canonicalize
from cp_compile.passes.sharding.learning import apply_learned_axes, find_input_axes, teach_axes
from cp_compile.passes.sharding.naming import name_sequence
from cp_compile.passes.sharding.partition import partition
from cp_compile.passes.sharding.propagate import propagate
from cp_compile.passes.sharding.randomness import index_random_numbers
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.views import return_input_views, return_view_bases

log = logging.getLogger("cp_compile.passes")


class Pass(NamedTuple):
    on_joint_graph: bool
    run: Callable[[Graph, Job], None]
    applies: Callable[[Job], bool] = lambda job: True


def find_sharded_outputs(_: Graph, job: Job) -> None:
    """A first trace, forward only. It also finds the fallbacks to report when Inductor's caches are warm."""

    def trace() -> None:
        with probed_outputs(job.module, forward_only=True):
            aot.inspect(job.module, job.inputs, lambda joint: run_after_autograd(joint, job, until=report_fallbacks))

    allow_guards_on_marked_sizes()
    first_trace.recall(job, trace)


def find_footprints(_: Graph, job: Job) -> None:
    """A trace of both passes, which is not cached: the choice of a plan needs its result at every call."""
    allow_guards_on_marked_sizes()
    aot.inspect(job.module, job.inputs, lambda joint: run_after_autograd(joint, job, until=estimate_footprints))


def _has_budget(job: Job) -> bool:
    return job.settings.memory_budget is not None


def _may_be_cut(job: Job) -> bool:
    """Into shards or into tiles."""
    return _has_peers(job) or _has_budget(job)


def _has_peers(job: Job) -> bool:
    return job.group.size > 1


def _is_real_and_has_peers(job: Job) -> bool:
    return _has_peers(job) and not job.is_dry_run


def _shards_caches(job: Job) -> bool:
    is_allowed = _is_real_and_has_peers(job) and job.settings.outputs != "full" and not job.is_piece
    return is_allowed and is_inference(job.module.graph)


def _is_parallel(job: Job) -> bool:
    return job.is_parallel


def _selects(job: Job) -> bool:
    return any(name_of(node) == "topk" for node in all_nodes(job.module))


def _chunks_in_parallel(job: Job) -> bool:
    return job.is_parallel and job.settings.chunk_logits


DYNAMO, JOINT = False, True
PASSES = [
    Pass(DYNAMO, note_sdpa_backends, lambda job: job.device.type == "cuda"),
    Pass(DYNAMO, report_skipped_attention, _is_real_and_has_peers),
    Pass(DYNAMO, capture),
    Pass(DYNAMO, return_input_views, _has_peers),
    Pass(DYNAMO, take_out_caches, _shards_caches),
    Pass(DYNAMO, find_written_caches, _shards_caches),
    Pass(DYNAMO, take_inputs),
    Pass(DYNAMO, name_sequence, _has_peers),
    Pass(DYNAMO, apply_learned_axes, _is_real_and_has_peers),
    Pass(DYNAMO, classify_outputs),
    Pass(DYNAMO, return_view_bases, _is_parallel),
    Pass(DYNAMO, postpone_logits, _chunks_in_parallel),
    Pass(DYNAMO, hoist_slices, _chunks_in_parallel),
    Pass(DYNAMO, return_formulas),
    Pass(DYNAMO, hash_program, _is_parallel),
    Pass(DYNAMO, find_sharded_outputs, _is_parallel),
    Pass(DYNAMO, report_known_fallbacks, _is_parallel),
    Pass(DYNAMO, teach_axes, _is_parallel),
    Pass(DYNAMO, return_shards, _is_parallel),
    Pass(DYNAMO, warn_if_sharding_stops, _has_peers),
    Pass(DYNAMO, find_footprints, _has_budget),
    Pass(JOINT, save_before_writes),
    Pass(JOINT, lift_masks),
    Pass(JOINT, list_keys),
    Pass(JOINT, pack_prefixes, lambda job: job.prefix_keys is not None),
    Pass(JOINT, fold_batches, _selects),
    Pass(JOINT, tile_selections, _selects),
    Pass(JOINT, chunk_logits, lambda job: job.settings.chunk_logits),
    Pass(JOINT, canonicalize, _may_be_cut),
    Pass(JOINT, index_random_numbers, _may_be_cut),
    Pass(JOINT, propagate, _has_peers),
    Pass(JOINT, keep_outputs_sharded, _has_peers),
    Pass(JOINT, find_input_axes, _is_real_and_has_peers),
    Pass(JOINT, count_flops),
    Pass(JOINT, report_fallbacks, _has_peers),
    Pass(JOINT, estimate_footprints, lambda job: job.is_dry_run or (_has_budget(job) and not job.memory_plan)),
    Pass(JOINT, follow_memory_plan, lambda job: job.memory_plan is not None),
    Pass(JOINT, partition, _has_peers),
    Pass(JOINT, share_digests),
    Pass(JOINT, defer_sums, lambda job: bool(job.convention.averaged)),
    Pass(JOINT, sink_readers, _has_peers),
    Pass(JOINT, bucket_reductions, _has_peers),
    Pass(JOINT, overlap_sums, _has_peers),
    Pass(JOINT, chain_collectives, _may_be_cut),
    Pass(JOINT, allow_replay, lambda job: job.replays),
]


def run_before_autograd(job: Job, until: Callable[..., None] | None = None) -> None:
    detach_graph(job.module)
    _run(DYNAMO, job.module.graph, job, until)
    job.module.recompile()


def run_after_autograd(graph: Graph, job: Job, until: Callable[..., None] | None = None) -> None:
    if any(rule_for(node).seed for node in graph.nodes):  # Inductor also hands over the bodies of higher-order ops
        _run(JOINT, graph, job, until)
        graph.lint()


def _run(on_joint_graph: bool, graph: Graph, job: Job, until: Callable[..., None] | None) -> None:
    for each in PASSES:
        if each.on_joint_graph == on_joint_graph and each.applies(job):
            each.run(graph, job)
            _show(each.run.__name__, graph)
        if each.run is until:
            break


def _show(name: str, graph: Graph) -> None:
    """For ``TORCH_LOGS=+cp_compile`` and tlparse."""

    def text() -> str:
        return graph.python_code("self", verbose=True).src

    log_graph(f"cp_compile_{name}", text)
    if log.isEnabledFor(logging.DEBUG):
        log.debug("after %s:\n%s", name, text())
