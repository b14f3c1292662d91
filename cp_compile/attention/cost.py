"""What a schedule sends, holds and takes, and so which one to run. It reads global values only."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cp_compile.attention.schedule import Problem, Schedule, key_heads, schedule
from cp_compile.ir.spec import Machine
from cp_compile.kernels.accumulator import PENDING
from cp_compile.kernels.interface import PRODUCTS
from cp_compile.kernels.wire import padded

#: A rank may hold visiting tensors of up to this many times its own q, k, v and out. The second
#: limit is for a memory budget, and a ring keeps to it.
MEMORY_LIMIT, BUDGETED_LIMIT = 4, 1
#: The model cannot tell apart times within this ratio, so the fewest bytes decide among them.
RESOLUTION = 1.05


@dataclass(frozen=True)
class Widths:
    """The size of one token. Its methods give the bytes that it takes in a message, for a number or array of heads."""

    batch: int
    key: int
    value: int
    item_bytes: int
    row_bytes: int = 0  # of the operands that travel with each query, over all heads

    def vectors(self, heads: Any, *widths: int) -> Any:
        return sum(padded(self.batch * heads * width * self.item_bytes) for width in widths)

    def statistics(self, heads: Any, count: int = 1) -> Any:
        return count * padded(self.batch * heads * max(4, self.item_bytes))


class Cost:
    """Arrays are by rank. Bytes and pairs are counted; seconds, for forward and backward, are modelled."""

    def __init__(self, plan: Schedule, problem: Problem, widths: Widths, machine: Machine, limit: float) -> None:
        self.schedule, self._problem, self._widths, self._machine = plan, problem, widths, machine
        self.rounds = int(plan.rounds.max()) + 1
        self._heads = np.array([[len(part)] for part in plan.heads])
        kv_heads = np.array([[len(key_heads(part, problem))] for part in plan.heads])
        self.pairs = (plan.work * self._heads).sum(1)

        # The bytes of a token, by taker.
        self._q = widths.vectors(self._heads, widths.key)
        self._out = widths.vectors(self._heads, widths.value) + widths.statistics(self._heads)
        self._kv = widths.vectors(kv_heads, widths.key, widths.value)
        # Tokens, as (taker, owner): all that are worked on, and those that travel.
        self._all_queries, self._all_keys = (
            cells.by_owner(wanted * cells.sizes).astype(np.int64)
            for cells, wanted in ((problem.queries, plan.queries), (problem.keys, plan.keys))
        )
        self._remote = 1 - np.eye(problem.ranks, dtype=np.int64)
        self._queries, self._kv_bytes = self._all_queries * self._remote, self._all_keys * self._remote * self._kv

        self._outward = (self._queries * (self._q + widths.row_bytes) + self._kv_bytes).sum(0)
        self.forward_bytes = self._outward + (self._queries * self._out).sum(1)
        q_length, kv_length = problem.queries.borders[-1], problem.keys.borders[-1]
        if problem.queries.owners is None:  # every rank gets every partial result
            result = widths.batch * problem.heads * q_length * (widths.value + 1) * max(4, widths.item_bytes)
            self.forward_bytes += (problem.ranks - 1) * result

        at_once = min(self._kv_bytes.sum(1).max(), 2 * self._by_round(self._kv_bytes).max())
        self.visiting_bytes = int((self._queries * (self._q + self._out)).sum(1).max() + at_once)
        own = q_length * widths.vectors(problem.heads, widths.key, widths.value)
        own += kv_length * widths.vectors(problem.kv_heads, widths.key, widths.value)
        self.fits = bool(self.visiting_bytes * problem.ranks <= limit * own)
        self.copied_bytes = self._copied_bytes()
        self.seconds = self._seconds()

    def backward_bytes(self, has_lse_gradient: bool = False, row_gradient_bytes: int = 0) -> np.ndarray:
        gradients = self._queries * (self._q + row_gradient_bytes) + self._kv_bytes
        return self._outward + (self._queries * self._upstream(has_lse_gradient)).sum(0) + gradients.sum(1)

    def _upstream(self, has_lse_gradient: bool = False) -> np.ndarray:
        widths = self._widths
        return widths.vectors(self._heads, widths.value, widths.value) + widths.statistics(
            self._heads, 1 + has_lse_gradient
        )

    def _copied_bytes(self) -> np.ndarray:
        """What packing, unpacking and merging read and write in both passes."""
        deals = self.schedule.deals_heads
        queries, keys = (x if deals else x * self._remote for x in (self._all_queries, self._all_keys))
        asked, answered = queries * (2 * self._q + self._upstream()), queries * (self._out + self._q)
        keys = keys * self._kv
        given, taken = (asked + 2 * keys).sum(0), (answered + keys).sum(1)
        returned = (answered + keys).sum(0)
        in_sequence = (asked + 2 * keys * (self.schedule.rounds == 0)).sum(1) if deals else 0
        # Each further round's results are read once, and share with two others a pass over float32 totals.
        rounds = np.count_nonzero(self._by_round(self.schedule.work), 0)
        results = (self._all_queries * (self._out + self._q)).sum(1)
        merged = results * np.where(rounds > 1, rounds + 1 + 4 * ((rounds - 2) // (PENDING - 1)), 0)
        return 2 * (given + taken + returned + in_sequence) + merged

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
        """One collective."""
        return max(taking.max(), giving.max()) + self._machine.latency if taking.any() else 0.0

    def _seconds(self) -> float:
        work = self._by_round(self.schedule.work * self._heads) * self._seconds_per_pair
        keys = self._wire_time(self._kv_bytes)
        moves = list(map(self._transfer, self._by_round(keys), self._by_round(keys, 1)))
        # A round's keys arrive during the round before it, so a rank can be one round ahead of the others.
        busy = sum(work[i : i + 2].sum(0).max() for i in range(0, self.rounds, 2))
        busy += sum(max(0.0, 3 * move - before.max()) for move, before in zip(moves[1:], work))
        # Nothing hides the queries and their results, the first keys in each pass, or the last keys' gradients.
        by_query = 3 * self._q + self._out + self._upstream() + 3 * self._widths.row_bytes
        queries = self._wire_time(self._queries * by_query / 4)
        waits = 4 * self._transfer(queries.sum(1), queries.sum(0)) + 2 * moves[0] + moves[-1]
        return float(busy + waits + self.copied_bytes.max() / self._machine.memory_bandwidth)


def candidates(strategy: str, problem: Problem, widths: Widths, machine: Machine, limit: float) -> list[Cost]:
    """The schedules that `strategy` allows, best first."""
    if problem.queries.owners is None:
        names = ["queries"]
    elif problem.keys.owners is None:
        names = ["ring"]
    elif strategy != "auto":
        names = [strategy]
    else:
        names = ["ring", "all_gather", "all_to_all"]
        if 2 * problem.queries.borders[-1] <= problem.keys.borders[-1]:
            names.append("queries")
        if 1 < problem.ranks_per_node < problem.ranks:
            names.append("hybrid")
    costs = []
    for name in names:
        costs.append(Cost(schedule(name, problem), problem, widths, machine, limit))
        pairs = costs[-1].pairs
        if name not in ("queries", "all_to_all") and pairs.max() > RESOLUTION * pairs.mean():
            costs.append(Cost(schedule(name, problem, balanced=True), problem, widths, machine, limit))
    costs.sort(key=lambda cost: (not cost.fits, cost.seconds))
    close = [x for x in costs if x.fits == costs[0].fits and x.seconds <= RESOLUTION * costs[0].seconds]
    best = min(close, key=lambda cost: cost.forward_bytes.sum())
    return [best, *(cost for cost in costs if cost is not best)]
