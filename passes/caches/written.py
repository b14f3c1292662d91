"""Finds the caches that a Dynamo graph writes to in place, so that they can be sharded."""

import collections

from torch import Tensor
from torch.fx import Graph, Node

from cp_compile.attention.ops import attention
from cp_compile.compat.dynamo import is_buffer, source_name
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import view_base
from cp_compile.passes.aliasing import can_stay_sharded, storage_of
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import is_dense, is_tensor, name_of, outputs_of, tensor_operands, value
from cp_compile.passes.views import leave_to_eager_code
from cp_compile.runtime.sharded import ShardedTensor
from cp_compile.runtime.warnings import warn_once

_STORES = ("setitem", "index_copy_", "index_put_", "scatter_", "copy_")


def keys_and_values(graph: Graph) -> dict[int, Tensor]:
    """By their storage, unless that holds queries too."""
    calls = graph.find_nodes(op="call_function", target=attention)
    queries = {storage_of(call.args[0]) for call in calls}
    return {storage_of(x): value(x) for call in calls for x in call.args[1:3] if storage_of(x) not in queries}


def find_written_caches(graph: Graph, job: Job) -> None:
    """The inputs in which the graph stores some tokens, and which attention reads. Plain ones are to be sharded."""
    inputs, read = graph.find_nodes(op="placeholder"), keys_and_values(graph)
    owners = collections.Counter(map(storage_of, filter(is_tensor, inputs)))
    stores = [tensor_operands(x) for x in graph.nodes if name_of(x) in _STORES]
    stored = {storage_of(operands[0]): value(operands[-1]) for operands in stores if len(operands) > 1}
    for number, node in enumerate(inputs):
        if not (is_tensor(node) and storage_of(node) in stored.keys() & read.keys()):
            continue
        dim, new = _token_dim(node, read[storage_of(node)]), stored[storage_of(node)]
        if dim is None or (new.ndim == value(node).ndim and hint(new.shape[dim]) == hint(value(node).shape[dim])):
            continue
        if not job.sharding.is_long(value(node).shape[dim]):
            continue
        _return_as_given(graph, job, number, node)
        if obstacle := _obstacle(node, job.inputs[number], dim, owners[storage_of(node)] > 1):
            warn_once(f"every rank holds all of the cache {source_name(node)}, since {obstacle}.", key=obstacle)
        elif type(job.inputs[number]) is Tensor:
            job.convention.to_shard[number] = dim


def _return_as_given(graph: Graph, job: Job, number: int, cache: Node) -> None:
    """An output that is the cache itself, as after a conversion that changes nothing."""
    same = {output: [cache] for output, x in enumerate(outputs_of(graph)) if value(x) is value(cache)}
    leave_to_eager_code(graph, job, same, number, is_of_input=True)


def _obstacle(cache: Node, given: Tensor, dim: int, is_shared: bool) -> str | None:
    """What keeps a cache from being sharded, and the fix."""
    replace = f"Replace it by cp_compile.shard(cache, {dim})"
    if not can_stay_sharded(cache):
        return "the graph returns a view of it. Return a clone"
    if isinstance(given, ShardedTensor):
        return f"it has been gathered. {replace}" if given._contents.is_materialized else None
    if is_buffer(cache) or type(given) is not Tensor:
        return f"it may be part of a state_dict. {replace}"
    if is_shared or view_base(given) is not given or not is_dense(given):
        return "it is a view of another tensor. Give each cache a tensor of its own"
    return None


def _token_dim(cache: Node, keys: Tensor) -> int | None:
    geometry = enumerate(zip(value(cache).shape, value(cache).stride()))
    return next((dim for dim, (size, step) in geometry if hint(size) > 1 and hint(step) == hint(keys.stride(2))), None)
