"""Finds the caches that a Dynamo graph writes to in place, so that they can be sharded."""

import collections

from torch import Tensor
from torch.fx import Graph, Node

from cp_compile.attention.ops import attention
from cp_compile.compat.dynamo import is_buffer, is_parameter, source_name
from cp_compile.compat.sizes import hint
from cp_compile.passes.aliasing import can_stay_sharded, storage_of
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import is_dense, is_tensor, name_of, tensor_operands, value
from cp_compile.passes.reports import warn_once

_STORES = ("setitem", "index_copy_", "index_put_", "scatter_", "copy_")


def keys_and_values(graph: Graph) -> dict[int, Tensor]:
    """By their storage, unless that holds queries too."""
    calls = graph.find_nodes(op="call_function", target=attention)
    queries = {storage_of(call.args[0]) for call in calls}
    return {storage_of(x): value(x) for call in calls for x in call.args[1:3] if storage_of(x) not in queries}


def find_plain_caches(graph: Graph, job: Job) -> None:
    """A plain input in which the graph stores tokens, and which attention reads as keys or values."""
    if job.settings.outputs == "full" or job.is_dry_run or job.is_piece:
        return
    inputs, read = graph.find_nodes(op="placeholder"), keys_and_values(graph)
    stored = {storage_of(tensor_operands(x)[0]) for x in graph.nodes if name_of(x) in _STORES and tensor_operands(x)}
    owners = collections.Counter(map(storage_of, filter(is_tensor, inputs)))
    for number, node in enumerate(inputs):
        is_plain = type(job.inputs[number]) is Tensor and not is_parameter(node) and _fills_storage(job.inputs[number])
        if not (is_plain and storage_of(node) in stored & read.keys() and owners[storage_of(node)] == 1):
            continue
        dim = _token_dim(node, read[storage_of(node)])
        if dim is None or not (can_stay_sharded(node) and job.sharding.is_long(value(node).shape[dim])):
            continue
        if is_buffer(node):
            warn_once(
                f"every rank holds all of the cache {source_name(node)}, since a buffer may be part of a state_dict. "
                f"To divide it, replace it by cp_compile.shard(cache, {dim})."
            )
        else:
            job.convention.to_shard[number] = dim


def _fills_storage(x: Tensor) -> bool:
    return is_dense(x) and x.untyped_storage().nbytes() == x.nbytes


def _token_dim(cache: Node, keys: Tensor) -> int | None:
    geometry = enumerate(zip(value(cache).shape, value(cache).stride()))
    return next((dim for dim, (size, step) in geometry if hint(size) > 1 and hint(step) == hint(keys.stride(2))), None)
