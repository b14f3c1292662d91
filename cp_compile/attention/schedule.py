"""The strategies. Each only says which rank takes which queries, heads and keys, and in what order."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from cp_compile.ir.layout import Layout


@dataclass(frozen=True, eq=False)
class Cells:
    """A sequence cut into the units that a schedule deals out. No cell straddles two owners."""

    borders: np.ndarray
    owners: np.ndarray | None  # None if it is replicated

    @staticmethod
    def of(layout: Layout | None, length: int, size: int) -> Cells:
        runs = list(layout.runs()) if layout else [(0, 0, length)]
        starts = [np.arange(start, stop, size) for _, start, stop in runs]
        owners = np.repeat(layout.owners, [len(x) for x in starts]) if layout else None
        return Cells(np.concatenate([*starts, [length]]), owners)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.borders)

    def held(self, ranks: int) -> np.ndarray:
        """``(rank, cell)``: whether the rank has the cell before anything moves."""
        if self.owners is None:
            return np.ones((ranks, len(self.sizes)), bool)
        return self.owners == np.arange(ranks)[:, None]

    def by_owner(self, values: np.ndarray) -> np.ndarray:
        """Sums ``(rank, cell)`` to ``(rank, the rank it has the cell from)``."""
        ranks = len(values)
        return np.diag(values.sum(1)) if self.owners is None else _product(values, self.held(ranks).T)


@dataclass(frozen=True, eq=False)
class Problem:
    """One attention call, as all ranks see it."""

    ranks: int
    ranks_per_node: int
    heads: int
    kv_heads: int
    queries: Cells
    keys: Cells
    work: np.ndarray  # (query cell, key cell): the pairs to compute for one head, over the batch


@dataclass(frozen=True, eq=False)
class Schedule:
    """Rank r attends ``queries[r]`` to ``keys[r]``, for the heads ``heads[r]``.

    It takes the keys of rank o in round ``rounds[r, o]``.
    """

    strategy: str
    balanced: bool
    #: Whether teams deal out the heads. A rank's own tokens then join the others in its buffers.
    deals_heads: bool
    heads: list[range]
    queries: np.ndarray  # (rank, query cell)
    keys: np.ndarray  # (rank, key cell)
    rounds: np.ndarray  # (rank, owner)
    work: np.ndarray  # (rank, owner): pairs for one head


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A matrix product of integers. It is exact in float64, so all ranks get the same bits."""
    return a.astype(np.float64) @ b.astype(np.float64, copy=False)


def key_heads(heads: range, problem: Problem) -> range:
    """The K/V heads that a range of query heads reads."""
    group = problem.heads // problem.kv_heads
    return range(heads.start // group, -(-heads.stop // group)) if heads else range(0)


def team_size(strategy: str, ranks: int, ranks_per_node: int) -> int:
    """Among how many ranks the strategy deals out the heads."""
    return {"all_to_all": ranks, "hybrid": min(ranks, ranks_per_node)}.get(strategy, 1)


def schedule(strategy: str, problem: Problem, balanced: bool = False) -> Schedule:
    """Ranks form teams. A team shares its members' queries and deals out the heads.

    A team is one rank under ``ring`` and ``all_gather``, a node under ``hybrid``, and everyone under
    ``all_to_all``. Under ``queries`` the keys stay and the queries visit them.
    """
    ranks = problem.ranks
    size = team_size(strategy, ranks, problem.ranks_per_node)
    team = np.arange(ranks) // size
    teams = int(team[-1]) + 1
    members = [range(t * size, min((t + 1) * size, ranks)) for t in range(teams)]
    heads = [part for each in members for part in _deal(range(problem.heads), len(each))]

    if strategy == "queries":
        allowed = problem.keys.held(ranks)
        queries = _product(allowed, problem.work.T) > 0
    else:
        assert problem.queries.owners is not None
        allowed, worker = np.ones((ranks, 1), bool), team[problem.queries.owners]
        if balanced:
            node = np.array([each.start for each in members]) // problem.ranks_per_node
            worker = _balance(problem.work.sum(1), worker, node)
        queries = (worker == team[:, None]) & np.array([[bool(part)] for part in heads])
    work = _product(queries, problem.work) * allowed
    work_by_owner = problem.keys.by_owner(work)

    distance = (team[:, None] - team) % teams
    if strategy == "all_gather":
        rounds = np.minimum(distance, 1)
    else:
        # Go round the ring, passing over the teams from which this rank needs nothing.
        needed = np.zeros((ranks, teams), bool)
        takers, owners = np.nonzero(work_by_owner)
        needed[takers, distance[takers, owners]] = needed[:, 0] = True
        rounds = np.take_along_axis(needed.cumsum(1) - 1, distance, 1)
    return Schedule(strategy, balanced, size > 1, heads, queries, work > 0, rounds, work_by_owner)


def _deal(items: range, parts: int) -> list[range]:
    return [items[i * len(items) // parts : (i + 1) * len(items) // parts] for i in range(parts)]


def head_groups(heads: int, kv_heads: int, count: int) -> list[tuple[slice, slice]]:
    """The query heads and the K/V heads of each of `count` like groups. Several may share one K/V head."""
    assert heads % count == 0
    size, kv_size = heads // count, max(1, kv_heads // count)
    firsts = [(number * size, number * kv_heads // count) for number in range(count)]
    return [(slice(first, first + size), slice(kv, kv + kv_size)) for first, kv in firsts]


def head_parts(heads: range, problem: Problem) -> list[tuple[slice, slice]]:
    """Cut a rank's heads into whole groups or parts of one group, which is what kernels take.

    Each part is its query heads and its K/V heads, counted from the rank's first.
    """
    group, first_key = problem.heads // problem.kv_heads, key_heads(heads, problem).start
    border = min(-(-heads.start // group) * group, heads.stop)
    edges = [heads.start, border, max(border, heads.stop // group * group), heads.stop]
    parts = [(range(a, b), key_heads(range(a, b), problem)) for a, b in itertools.pairwise(edges) if a < b]
    return [
        (slice(q.start - heads.start, q.stop - heads.start), slice(kv.start - first_key, kv.stop - first_key))
        for q, kv in parts
    ]


def _balance(work: np.ndarray, worker: np.ndarray, node: np.ndarray) -> np.ndarray:
    """Hand query cells from teams with too much work to teams with too little, nearby if possible.

    The heaviest cells go, since they move the most work per byte. Neighbouring cells read the same
    keys, so one taker gets them for as long as it has room.
    """
    worker, load = worker.copy(), np.bincount(worker, work, len(node))
    limit = 1.03 * load.mean()
    for giver in np.argsort(-load, kind="stable"):
        taker = giver
        cells = np.flatnonzero((worker == giver) & (work > 0))
        for cell in cells[np.argsort(-work[cells], kind="stable")]:
            if load[giver] <= limit:
                break
            if taker == giver or load[taker] + work[cell] > limit:
                near = (node == node[giver]) & (load + work[cell] <= limit)
                taker = np.argmin(np.where(near, load, np.inf) if near.any() else load)
            if load[taker] + work[cell] < load[giver]:
                load[giver] -= work[cell]
                load[taker] += work[cell]
                worker[cell] = taker
    return worker
