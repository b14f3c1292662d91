"""What a schedule sends, holds and takes, and so which one to run. It reads global values only."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from cp_compile.attention.schedule import Problem, Schedule, key_heads, schedule
from cp_compile.attention.spec import Machine
from cp_compile.kernels.interface import PRODUCTS

#: A rank may hold visiting tensors of up to this many times its own q, k, v and out.
MEMORY_LIMIT = 4
#: The model cannot tell apart times within this ratio, so the fewest bytes decide among them.
RESOLUTION = 1.05
#: Exchanges per transfer: two tensors out, again in the backward pass, and their gradients back.
_EXCHANGES = 6


@dataclass(frozen=True)
class Widths:
    """The size of one token of one head."""

    batch: int
    key: int
    value: int
    item_bytes: int
    row_bytes: int = 0  # of the operands that travel with each query, over all heads

    def bytes_of(self, entries: int, statistics: int = 0) -> int:
        return self.batch * (entries * self.item_bytes + statistics * max(4, self.item_bytes))


class Cost:
    """Arrays are by rank. Bytes and pairs are counted; seconds, for forward and backward, are modelled."""

    def __init__(self, plan: Schedule, problem: Problem, widths: Widths, machine: Machine) -> None:
        self.schedule, self._problem, self._widths, self._machine = plan, problem, widths, machine
        self.rounds = int(plan.rounds.max()) + 1
        reads = [[key_heads(part, problem) for part in stage] for stage in plan.stages]
        if self.rounds == 1:  # stages that read the same K/V heads share one transfer
            reads = [stage for stage, _ in itertools.groupby(reads)]
        heads, kv_heads = (np.array([list(map(len, stage)) for stage in x]) for x in (plan.stages, reads))
        self._heads = heads.sum(0)[:, None]
        self.pairs = (plan.work * self._heads).sum(1)

        # What travels, as (taker, owner).
        remote = 1 - np.eye(problem.ranks, dtype=np.int64)
        queries, keys = (
            cells.by_owner(wanted * cells.sizes).astype(np.int64) * remote
            for cells, wanted in ((problem.queries, plan.queries), (problem.keys, plan.keys))
        )
        self._rows, self._queries = queries * (heads > 0).sum(0)[:, None], queries * self._heads
        self._q, self._out = widths.bytes_of(widths.key), widths.bytes_of(widths.value, 1)
        kv = widths.bytes_of(widths.key + widths.value)
        self._kv_bytes = keys * kv_heads.sum(0)[:, None] * kv

        outward = (self._queries * self._q + self._rows * widths.row_bytes + self._kv_bytes).sum(0)
        self._outward, self.forward_bytes = outward, outward + self._queries.sum(1) * self._out
        q_length, kv_length = problem.queries.borders[-1], problem.keys.borders[-1]
        if problem.queries.owners is None:  # every rank gets every partial result
            self.forward_bytes += (problem.ranks - 1) * problem.heads * q_length * widths.bytes_of(0, widths.value + 1)

        largest = self._by_round(self._kv_bytes).max()
        at_once = min(self._kv_bytes.sum(1).max(), 2 * largest // len(reads))
        self.visiting_bytes = int(self._queries.sum(1).max() * (self._q + self._out) + at_once)
        own = q_length * problem.heads * (self._q + self._out) + kv_length * problem.kv_heads * kv
        self.fits = bool(self.visiting_bytes * problem.ranks <= MEMORY_LIMIT * own)
        self.seconds = self._seconds()

    def backward_bytes(self, has_lse_gradient: bool = False, row_gradient_bytes: int = 0) -> np.ndarray:
        upstream = self._widths.bytes_of(2 * self._widths.value, 1 + has_lse_gradient)
        gradients = self._queries * self._q + self._rows * row_gradient_bytes + self._kv_bytes
        return self._outward + self._queries.sum(0) * upstream + gradients.sum(1)

    @property
    def efficiency(self) -> float:
        """The share of the modelled time in which the average rank computes."""
        return float(self.pairs.mean() * self._seconds_per_pair / self.seconds)

    @property
    def _seconds_per_pair(self) -> float:
        return PRODUCTS * (self._widths.key + self._widths.value) / self._machine.flops

    def _by_round(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """Sums ``(taker, owner)`` to ``(round, taker)``, or with `axis` 1 to ``(round, owner)``."""
        ranks = len(values)
        slots = self.schedule.rounds * ranks + np.expand_dims(np.arange(ranks), 1 - axis)
        return np.bincount(slots.ravel(), values.ravel(), self.rounds * ranks).reshape(self.rounds, ranks)

    def _wire_time(self, volume: np.ndarray) -> np.ndarray:
        machine, node = self._machine, np.arange(self._problem.ranks) // self._problem.ranks_per_node
        return volume / np.where(node[:, None] == node, machine.intra_node_bandwidth, machine.inter_node_bandwidth)

    def _transfer(self, taking: np.ndarray, giving: np.ndarray) -> float:
        return max(taking.max(), giving.max()) + _EXCHANGES * self._machine.latency if taking.any() else 0.0

    def _seconds(self) -> float:
        stages = len(self.schedule.stages)
        work = self._by_round(self.schedule.work * self._heads) * self._seconds_per_pair
        # A round's keys arrive during the round before it, so a rank can be one round ahead of the others.
        keys = self._wire_time(3 * self._kv_bytes)
        moves = list(map(self._transfer, self._by_round(keys), self._by_round(keys, 1)))
        busy = sum(work[i : i + 2].sum(0).max() for i in range(0, self.rounds, 2))
        busy += sum(max(0.0, move - before.max()) for move, before in zip(moves[1:], work))
        # Of several stages, only one waits for its queries and first keys.
        queries = self._wire_time(3 * (self._queries * (self._q + self._out) + self._rows * self._widths.row_bytes))
        start = moves[0] + self._transfer(queries.sum(1), queries.sum(0))
        waits = start / stages + (stages - 1) * _EXCHANGES * self._machine.latency
        return float(waits + max(busy, start - start / stages))


def candidates(strategy: str, problem: Problem, widths: Widths, machine: Machine) -> list[Cost]:
    """The schedules that `strategy` allows, best first."""
    if problem.queries.owners is None:
        names = ["queries"]
    elif problem.keys.owners is None:
        names = ["ring"]
    elif strategy != "auto":
        names = [strategy]
    else:
        names = ["ring", "all_gather", "all_to_all"]
        names += ["queries"] * bool(2 * problem.queries.borders[-1] <= problem.keys.borders[-1])
        names += ["hybrid"] * (1 < problem.ranks_per_node < problem.ranks)
    costs = []
    for name in names:
        costs.append(Cost(schedule(name, problem), problem, widths, machine))
        pairs = costs[-1].pairs
        if name not in ("queries", "all_to_all") and pairs.max() > RESOLUTION * pairs.mean():
            costs.append(Cost(schedule(name, problem, balanced=True), problem, widths, machine))
    costs.sort(key=lambda cost: (not cost.fits, cost.seconds))
    close = [x for x in costs if x.fits == costs[0].fits and x.seconds <= RESOLUTION * costs[0].seconds]
    best = min(close, key=lambda cost: cost.forward_bytes.sum())
    return [best, *(cost for cost in costs if cost is not best)]
