"""What a schedule sends, holds and takes, and so which one to run. It reads global values only."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from cp_compile.attention.schedule import Problem, Schedule, key_heads, schedule
from cp_compile.attention.spec import Machine

#: A rank may hold visiting tensors of up to this many times its own q, k, v and out.
MEMORY_LIMIT = 4
#: Matrix products per query-key pair: two forward and five backward.
_PRODUCTS = 7


@dataclass(frozen=True)
class Widths:
    """The size of one token of one head."""

    batch: int
    key: int
    value: int
    item_bytes: int

    def bytes_of(self, entries: int, statistics: int = 0) -> int:
        return self.batch * (entries * self.item_bytes + statistics * max(4, self.item_bytes))


@dataclass(frozen=True, eq=False)
class Cost:
    """Arrays are by rank. Bytes and pairs are counted; seconds, for forward and backward, are modelled."""

    schedule: Schedule
    forward_bytes: np.ndarray
    backward_bytes: np.ndarray
    pairs: np.ndarray  # over all heads
    visiting_bytes: int
    fits: bool
    rounds: int
    seconds: float


def estimate(plan: Schedule, problem: Problem, widths: Widths, machine: Machine) -> Cost:
    ranks, remote = problem.ranks, 1 - np.eye(problem.ranks)
    node = np.arange(ranks) // problem.ranks_per_node
    speed = np.where(node[:, None] == node, machine.intra_node_bandwidth, machine.inter_node_bandwidth)

    def transfer(volume: np.ndarray) -> float:
        time = volume / speed
        return max(time.sum(0).max(), time.sum(1).max()) + 6 * machine.latency if volume.any() else 0.0

    # Tokens times heads, as (taker, owner). Stages that read the same K/V heads share one transfer.
    heads = np.sum([[len(part) for part in stage] for stage in plan.stages], 0)[:, None]
    reads = [[key_heads(part, problem) for part in stage] for stage in plan.stages]
    kv_heads = np.sum([[len(part) for part in stage] for stage, _ in itertools.groupby(reads)], 0)[:, None]
    rounds = int(plan.rounds.max()) + 1
    if rounds > 1:
        kv_heads = np.sum([[len(part) for part in stage] for stage in reads], 0)[:, None]
    queries = problem.queries.by_owner(plan.queries * problem.queries.sizes) * remote * heads
    keys = problem.keys.by_owner(plan.keys * problem.keys.sizes) * remote * kv_heads

    q, out = widths.bytes_of(widths.key), widths.bytes_of(widths.value, 1)
    upstream, kv = widths.bytes_of(2 * widths.value, 1), widths.bytes_of(widths.key + widths.value)
    sent, taken = queries.sum(0), queries.sum(1)
    forward = sent * q + taken * out + keys.sum(0) * kv
    backward = sent * (q + upstream) + taken * q + (keys.sum(0) + keys.sum(1)) * kv
    if problem.queries.owners is None and ranks > 1:
        forward = forward + (ranks - 1) * problem.heads * problem.queries.borders[-1] * out

    # A round's keys arrive during the round before it. Of several stages, only one waits for its queries.
    rate = _PRODUCTS * (widths.key + widths.value) / machine.flops
    compute = [(plan.work * (plan.rounds == r) * heads).sum(1).max() * rate for r in range(rounds)]
    visiting = [keys * (plan.rounds == r) * kv for r in range(rounds)]
    moves = [transfer(3 * volume) for volume in visiting]
    stages = len(plan.stages)
    exposed = moves[0] + transfer(queries * (3 * q + out + upstream))
    busy = sum(map(max, compute, [*moves[1:], 0.0]))
    seconds = exposed / stages + max(busy, exposed * (1 - 1 / stages)) + (stages - 1) * 6 * machine.latency

    held = int((taken * (q + out)).max() + min(rounds, 2) * max(x.sum(1).max() for x in visiting) / stages)
    if plan.strategy == "all_gather":
        held = int((taken * (q + out) + keys.sum(1) * kv).max())
    own = (
        problem.queries.borders[-1] * problem.heads * (q + out)
        + problem.keys.borders[-1] * problem.kv_heads * kv
    )
    fits = bool(held <= MEMORY_LIMIT * own / ranks)
    pairs = (plan.work * heads).sum(1)
    return Cost(plan, forward.astype(np.int64), backward.astype(np.int64), pairs, held, fits, rounds, seconds)


def candidates(strategy: str, problem: Problem, widths: Widths, machine: Machine) -> list[Cost]:
    """The schedules that `strategy` allows, best first. Of two equals the simpler comes first."""
    if problem.queries.owners is None:
        names = ["queries"]
    elif problem.keys.owners is None:
        names = ["ring"]
    elif strategy != "auto":
        names = [strategy]
    else:
        names = ["ring", "all_gather", "all_to_all", "queries"]
        names += ["hybrid"] * (1 < problem.ranks_per_node < problem.ranks)
    costs = []
    for name in names:
        costs.append(estimate(schedule(name, problem), problem, widths, machine))
        pairs = costs[-1].pairs
        if name not in ("queries", "all_to_all") and pairs.max() > 1.05 * pairs.mean():
            costs.append(estimate(schedule(name, problem, balanced=True), problem, widths, machine))
    return sorted(costs, key=lambda cost: (not cost.fits, cost.seconds))
