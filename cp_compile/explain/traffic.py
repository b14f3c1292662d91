"""Counts the bytes that a partitioned graph's collectives send."""

import math

import numpy as np
from torch import Tensor
from torch.fx import Node

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.attention.plan import Call, Plan
from cp_compile.comm import collectives
from cp_compile.comm.group import Group
from cp_compile.comm.shuffle import Shuffle
from cp_compile.explain.evaluator import Evaluator
from cp_compile.ir.layout import Shard
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.passes.nodes import arguments, value, values
from cp_compile.recurrence.engine import RUNS


def backward_bytes(node: Node, plan: Plan) -> np.ndarray:
    named = arguments(node)
    spec = plan.call.spec
    moving = [i for i in named["wanted"] if i in spec.row_operands]
    item_bytes = value(named["lse"]).element_size()
    row_bytes = sum(attention_ops.row_bytes(spec, i, value(named["operands"][i]), item_bytes) for i in moving)
    return plan.cost.backward_bytes(named["grad_lse"] is not None, row_bytes)


def listed_bytes(call: Call, k: Tensor, backwards: int) -> np.ndarray:
    """What each rank sends where keys are listed: its own in each pass, and the gradients of the others'."""
    if not (call.spec.listed and call.kv_layout):
        return np.zeros(call.group.size, np.int64)
    own = np.array([call.kv_layout.size(rank) for rank in range(call.group.size)])
    visits = own * (call.group.size - 1) * k.element_size() * (1 + backwards)
    grads = (call.kv_length - own) * statistics_dtype(k.dtype).itemsize * backwards
    return (visits + grads) * k.shape[0] * k.shape[1] * (call.widths.key + call.widths.value)


def reduced_bytes(node: Node) -> int:
    return sum(x.numel() * collectives.reduced_dtype(x.dtype).itemsize for x in value(node)[:-1])


def state_bytes(node: Node) -> int:
    """What a recurrence sends to each other rank, in either pass: a state and a transfer for each run."""
    k, v = (value(arguments(node)[name]) for name in "kv")
    return RUNS * v.shape[0] * v.shape[2] * k.shape[3] * (k.shape[3] + v.shape[3]) * statistics_dtype(v.dtype).itemsize


def moved_bytes(node: Node, group: Group, evaluate: Evaluator) -> np.ndarray:
    """What each rank sends for a collective other than attention and sums."""
    named, ranks = values(arguments(node)), group.size
    if node.target is ops.all_reduce:
        return np.full(ranks, reduced_bytes(node) * (ranks - 1))
    fake, source = value(node.args[0]), Shard.decode(named.get("source") or named["shard"])
    layout, entry = source.layout, math.prod(fake.shape[: source.dim] + fake.shape[source.dim + 1 :])
    counts = np.zeros((ranks, ranks), np.int64)  # entries, as (sender, receiver)
    if node.target is ops.scan:
        counts += np.bincount(layout.owners, minlength=ranks)[:, None]
        fake = fake.new_empty((), dtype=collectives.reduced_dtype(fake.dtype))
    elif node.target is ops.gather:
        counts += [[layout.size(rank) * source.outer] for rank in range(ranks)]
    elif node.target is ops.reshard and (target := Shard.decode(named["target"])).dim != source.dim:
        held, taken = ([x.layout.size(rank) * x.outer for rank in range(ranks)] for x in (source, target))
        counts += np.outer(held, taken)
        entry //= fake.shape[target.dim]
    elif node.target is ops.reshard:
        for owner, taker, tokens in collectives.overlaps(source.flattened().layout, target.flattened().layout):
            counts[owner, taker] += tokens
    elif (index := evaluate(arguments(node)["index"])) is None:
        counts += len(named["index"]) // ranks**2
    else:
        counts = Shuffle(group, source, Shard.decode(named["target"]), index, named["is_padded"]).counts.numpy()
    sent = counts.sum(0 if node.target is ops.push else 1) - counts.diagonal()
    return sent * entry * fake.element_size()
