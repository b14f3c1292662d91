"""Puts the collectives in one order on every rank, and lets neighbours share a message."""

import operator

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.attention.decoding import decode
from cp_compile.attention.digest import digest
from cp_compile.compat.aot import tangents
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import arguments, downstream, forward_pass, is_tensor, save, size_in_bytes, upstream, value
from cp_compile.recurrence.ops import RECURRENCE

BUCKET_BYTES = 32 << 20
#: A bucket with this much closes at a layer's attention, after which it travels behind the next layer's products.
WORTH_HIDING = 1 << 20
COMMUNICATING = (*ATTENTION, *RECURRENCE, decode, digest, ops.by_rows, *ops.COLLECTIVES)


def bucket_reductions(graph: Graph, job: Job) -> None:
    """Join all-reduces until one of them is read, or the bucket is full."""
    build, backward = Builder(graph), downstream(graph, tangents(graph))
    buckets: dict[tuple[object, ...], list[Node]] = {}

    def size(key: tuple[object, ...]) -> int:
        return sum(size_in_bytes(x.args[0][0]) for x in buckets[key])

    def close(key: tuple[object, ...]) -> None:
        members = buckets.pop(key)
        if len(members) > 1:
            last = members[-1]
            with build.before(last):
                joined = build(ops.all_reduce, [x.args[0][0] for x in members], *last.args[1:])
                for number, member in enumerate(members):
                    (result,) = member.users
                    result.replace_all_uses_with(build.item(joined, number))

    for node in list(graph.nodes):
        if node.target is operator.getitem:
            continue
        read = {x.args[0] for x in node.all_input_nodes if x.target is operator.getitem}
        for key in [key for key, members in buckets.items() if not read.isdisjoint(members)]:
            close(key)
        if node.target is attention_ops.attention_backward:
            for key in [key for key in buckets if size(key) >= WORTH_HIDING]:
                close(key)
        if node.target is ops.all_reduce:
            fake = value(node)[0]
            key = node.args[1], fake.dtype, fake.device, node in backward
            buckets.setdefault(key, []).append(node)
            if size(key) >= BUCKET_BYTES:
                close(key)
    for key in list(buckets):
        close(key)
    graph.eliminate_dead_code()


def _is_chained(node: Node, job: Job) -> bool:
    """A memory plan holds only as much as it says if its tiles and copies keep their places too."""
    if node.target in COMMUNICATING:
        return job.memory_plan is not None or bool(arguments(node)["group"])
    return node.target in (*ops.OFFLOADS, *ops.RELOADS)


def chain_collectives(graph: Graph, job: Job) -> None:
    """Hand a token from each collective to the next, and fix the pass in which each one runs.

    Inductor deletes what only an empty tensor reads. If that can happen, an output holds on to the chain.
    """
    build, gradients = Builder(graph), tangents(graph)
    forward = forward_pass(graph) | upstream(graph, [node for node in graph.nodes if node.target in ops.OFFLOADS])
    last: dict[bool, Node] = {}
    for node in [node for node in graph.nodes if _is_chained(node, job)]:
        is_forward, token = node in forward, None
        if is_forward in last:
            previous = last[is_forward]
            with build.before(node, previous):
                token = build.item(previous, len(value(previous)) - 1)
        elif not is_forward:
            with build.before(node):
                token = build(ops.token_after, gradients[0])
        node.update_arg(list(arguments(node)).index("token"), token)
        last[is_forward] = node
        if is_forward:
            save(node)
    if not any(map(job.sharding.has_empty_shard, job.sharding.layouts)):
        return
    output = graph.output_node()
    for is_forward, node in last.items():
        readers = downstream(graph, [node]) & (forward if is_forward else set(graph.nodes))
        if candidates := [x for x in output.all_input_nodes if x in readers and is_tensor(x) and not x.is_impure()]:
            smallest = min(candidates, key=size_in_bytes)
            with build.before(output, smallest):
                copy = build(ops.copy_after, smallest, build.item(node, len(value(node)) - 1))
            output.replace_input_with(smallest, copy)
            if is_forward:
                save(node)  # with its new token
