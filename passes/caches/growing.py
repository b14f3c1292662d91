"""Takes a cache out of a Dynamo graph that only appends a few tokens to it, and attends to it with a few queries.

The run time then appends in place, and no layout or local size is part of the graph.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile.attention.decoding import decode
from cp_compile.attention.ops import attention
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import detect_fake_mode
from cp_compile.ir.convention import ViewOutput
from cp_compile.ir.sizes import same
from cp_compile.ir.spec import Spec
from cp_compile.passes.aliasing import is_pristine, storage_of
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, aten, is_tensor, name_of, outputs_of, set_output, value
from cp_compile.passes.views import view_chain, view_ops
from cp_compile.runtime.sharded import ShardedTensor

_JOINS = ("cat", "concat", "concatenate")
_SIZES = ("size", "sym_size", "numel", "sym_numel")


@dataclass(eq=False)
class _Cache:
    number: int
    placeholder: Node
    dim: int
    #: The input with the new tokens behind it. With none, it is the input.
    whole: Node
    new: Node | None = None
    #: What goes with the cache: `whole`, its views, and what capture has left unread.
    nodes: list[Node] = field(default_factory=list)
    sizes: list[Node] = field(default_factory=list)
    #: For each node that attention reads, the dimensions of `whole` in its order.
    orders: dict[Node, list[int]] = field(default_factory=dict)

    @property
    def readers(self) -> list[Node]:
        return [user for node in self.orders for user in node.users if user.target is attention]


def take_out_caches(graph: Graph, job: Job) -> None:
    found = (_find(job, number, node) for number, node in enumerate(graph.find_nodes(op="placeholder")))
    caches = _in_pairs([cache for cache in found if cache])
    if not caches:
        return
    build, read = Builder(graph), {node: cache for cache in caches for node in cache.orders}
    with build.before(next(node for node in graph.nodes if node.op != "placeholder")):
        for query in (query for cache in caches for query in cache.sizes):
            build.replace_size(query)
    for node in [node for node in graph.nodes if node.target is attention and node.args[1] in read]:
        _decode(build, node, read, job)
    for cache in caches:
        _return_new_tokens(build, cache, job)
        job.convention.caches[cache.number] = cache.new is not None
        with detect_fake_mode(job.inputs):
            job.inputs[cache.number] = torch.empty(0, dtype=value(cache.whole).dtype, device=value(cache.whole).device)
    for node in sorted({node for cache in caches for node in cache.nodes}, reverse=True):
        graph.erase_node(node)
    job.is_parallel = True


def _find(job: Job, number: int, placeholder: Node) -> _Cache | None:
    x = job.inputs[number]
    if not (isinstance(x, ShardedTensor) and x.ndim == 4 and is_pristine(placeholder)):
        return None
    boundary, group, is_materialized, _ = x.__tensor_flatten__()[1]
    if is_materialized or group != job.group:
        return None
    cache = _Cache(number, placeholder, boundary.dim, placeholder)
    for join in [user for user in placeholder.users if _appends(user, cache, job)][:1]:
        cache.whole, cache.new = join, join.args[0][1]
    is_understood = _follow(placeholder, cache, job)
    return cache if is_understood and (cache.new or cache.orders) else None


def _appends(node: Node, cache: _Cache, job: Job) -> bool:
    parts: Any = node.args[0] if name_of(node) in _JOINS and node.args else ()
    if len(parts) != 2 or parts[0] is not cache.placeholder or not (is_pristine(node) and is_pristine(parts[1])):
        return False
    old, new, joined = value(parts[0]), value(parts[1]), value(node)
    if new.ndim != 4 or storage_of(parts[1]) == storage_of(parts[0]) or not old.dtype == new.dtype == joined.dtype:
        return False
    is_along = hint(joined.shape[cache.dim]) == hint(old.shape[cache.dim] + new.shape[cache.dim])
    return is_along and not job.sharding.is_long(new.shape[cache.dim])


def _follow(node: Node, cache: _Cache, job: Job) -> bool:
    """Whether all that reads `node` can do without it."""
    for user in node.users:
        if name_of(user) in _SIZES:
            cache.sizes.append(user)
        elif user.op == "output":
            if cache.new is None or view_chain(node)[0] is not cache.whole:
                return False
        elif user.target is attention:
            if not (_can_decode(user, node, job) and (order := _order(node, cache))):
                return False
            cache.orders[node] = order
        elif is_tensor(user) and (user is cache.whole or storage_of(user) == storage_of(node) or _is_unread(user)):
            cache.nodes.append(user)
            if not _follow(user, cache, job):
                return False
        else:
            return False
    return True


def _is_unread(node: Node) -> bool:
    """Nothing but sizes follows from it."""
    if name_of(node) in _SIZES:
        return True
    return is_tensor(node) and is_pristine(node) and all(map(_is_unread, node.users))


def _can_decode(call: Node, cached: Node, job: Job) -> bool:
    named = arguments(call)
    spec = Spec.from_text(named["spec"])
    is_only_read_as_keys = cached not in (named["q"], *named["operands"])
    has_few_queries = not job.sharding.is_long(value(named["q"]).shape[2])
    return is_only_read_as_keys and has_few_queries and not (spec.dropout or spec.listed)


def _order(view: Node, cache: _Cache) -> list[int] | None:
    """None unless `view` only permutes the whole cache, and has the tokens where attention wants them."""
    whole, order = value(cache.whole), list[int]()
    for size, stride in zip(value(view).shape, value(view).stride()):
        alike = [dim for dim in range(4) if dim not in order and same(whole.shape[dim], size)]
        order += [dim for dim in alike if same(size, 1) or hint(whole.stride(dim)) == hint(stride)][:1]
    return order if storage_of(view) == storage_of(cache.whole) and len(order) == 4 and order[2] == cache.dim else None


def _in_pairs(caches: list[_Cache]) -> list[_Cache]:
    """Those whose attention takes both its keys and its values from such caches."""
    read = {node for cache in caches for node in cache.orders}
    paired = [cache for cache in caches if all(read.issuperset(call.args[1:3]) for call in cache.readers)]
    return paired if len(paired) == len(caches) else _in_pairs(paired)


def _decode(build: Builder, call: Node, read: dict[Node, _Cache], job: Job) -> None:
    named, tokens, description = arguments(call), [], []
    with build.before(call):
        for node in (named["k"], named["v"]):
            cache, fake = read[node], value(node)
            description += [cache.number, *cache.orders[node]]
            if cache.new:
                tokens.append(build(aten.permute.default, cache.new, cache.orders[node]))
            else:
                tokens.append(build.full([1, 1, 1, fake.shape[3]], 0, fake))
        rest: Any = named["operands"], named["scalars"], named["spec"], [], description, job.group.name, None
        call.replace_all_uses_with(build(decode, named["q"], *tokens, *rest))
    call.graph.erase_node(call)


def _return_new_tokens(build: Builder, cache: _Cache, job: Job) -> None:
    graph = cache.whole.graph
    chains = {number: view_chain(x) for number, x in enumerate(outputs_of(graph)) if x in cache.nodes}
    for number, (_, *views) in chains.items():
        with build.before(graph.output_node()):
            set_output(graph, number, build(aten.clone.default, cache.new))
        job.convention.grown[number] = cache.number
        if views or number != min(chains):
            job.convention.views[number] = ViewOutput(min(chains), False, view_ops(views))
