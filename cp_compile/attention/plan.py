"""From a mask and a layout to the steps of one rank. Every rank derives the same plan, without talking."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile import expr
from cp_compile.attention import cost, masking
from cp_compile.attention.route import Route
from cp_compile.attention.schedule import Cells, Problem, key_heads
from cp_compile.attention.sparsity import BUDGET, Mask, Side
from cp_compile.attention.spec import Spec
from cp_compile.collectives import Group
from cp_compile.expr import TRUE, Expr, apply
from cp_compile.kernels.interface import TILE, Kind, Tiles
from cp_compile.layout import Layout

#: The most cells along a side of the square. Longer sequences get larger cells.
MAX_CELLS = 2048


class Call(NamedTuple):
    """All that a plan depends on, but for the values of the mask's operands."""

    spec: Spec
    group: Group
    q_layout: Layout | None  # None if every rank holds the whole sequence
    kv_layout: Layout | None
    q_length: int
    kv_length: int
    heads: int
    kv_heads: int
    widths: cost.Widths
    scalars: tuple[int, ...]
    device: torch.device


@dataclass(eq=False)
class Step:
    """One query buffer meets one key buffer. Consecutive steps may share a route, and so a transfer."""

    queries: Route
    keys: Route
    tiles: Tiles | None = None  # None while they depend on row operands, which may yet have to arrive


class Plan:
    """Which tiles have work, and the cheapest schedule for them.

    Where a row is sunk throughout (see `masking`), the mask opens that row again. It then reads one
    more operand, `sunk_rows`, numbered after the call's own.
    """

    def __init__(self, call: Call, operands: Sequence[Tensor | None]) -> None:
        self.call, self.masking = call, masking.split(call.spec.score)
        needed = set(self.masking.operands) - set(call.spec.row_operands)
        self._operands = [x.cpu() if i in needed and x is not None else None for i, x in enumerate(operands)]
        self.predicate = self.masking.visible
        self.sunk_rows: Tensor | None = None

        lanes = math.prod(self._mask().lanes)
        cells = min(MAX_CELLS, math.isqrt(4 * BUDGET // lanes) + 1)
        queries, keys = (
            Cells.of(layout, length, TILE * math.ceil(length / cells / TILE))
            for layout, length in ((call.q_layout, call.q_length), (call.kv_layout, call.kv_length))
        )
        sides = [Side.of(torch.arange(x.borders[-1]), x.borders.tolist()) for x in (queries, keys)]
        if self.masking.visible is not self.masking.allowed:
            self._open_sunk_rows(*sides)
        self.kinds = self._mask().bound(*sides)
        entries = (self.kinds != Kind.EMPTY).sum(0).numpy() * (call.widths.batch // len(self.kinds))
        work = entries * np.outer(queries.sizes, keys.sizes).astype(np.float64)
        machine, ranks = call.spec.machine, call.group.size
        node = min(machine.ranks_per_node, ranks)
        self.problem = Problem(ranks, node, call.heads, call.kv_heads, queries, keys, work)
        levels = 0 if self.sunk_rows is None else call.heads * call.widths.bytes_of(0, 1)
        widths = dataclasses.replace(call.widths, row_bytes=call.widths.row_bytes + levels)
        self.candidates = cost.candidates(call.spec.strategy, self.problem, widths, machine)
        self.cost = self.candidates[0]

    def _mask(self, predicate: Expr | None = None, operands: Sequence[Tensor | None] | None = None) -> Mask:
        call, data = self.call, self._operands if operands is None else operands
        return Mask(predicate or self.predicate, data, call.scalars, call.widths.batch, call.heads)

    def _open_sunk_rows(self, queries: Side, keys: Side) -> None:
        if any(self._operands[load.value] is None for load in expr.loads(self.predicate)):
            rows = torch.ones(1, 1, self.call.q_length, dtype=torch.bool)  # only their owners can tell
        else:
            rows = self._mask().blind_rows(queries, keys)
            if rows.any() and self.masking.allowed is not TRUE:
                rows = rows & ~self._mask(self.masking.allowed).blind_rows(queries, keys)
        if rows.any():
            lanes = [lane if size > 1 else expr.const(0) for lane, size in zip((expr.B, expr.H), rows.shape)]
            self.is_sunk = expr.load(len(self._operands), [*lanes, expr.Q], torch.bool)
            self.predicate = apply("where", self.is_sunk, self.masking.allowed, self.predicate)
            self._operands.append(rows)
            self.sunk_rows = rows.to(self.call.device)

    @functools.cached_property
    def steps(self) -> list[Step]:
        schedule, problem, call = self.cost.schedule, self.problem, self.call
        owners = problem.keys.owners
        rounds = schedule.rounds[:, owners] if owners is not None else np.zeros((1, 1), int)
        steps: list[Step] = []
        last = None
        for heads in schedule.stages:
            queries = Route(call.group, problem.queries, schedule.queries, heads, call.device)
            kv_heads = [key_heads(part, problem) for part in heads]
            for number in range(self.cost.rounds):
                if last != (number, kv_heads):
                    wanted = schedule.keys & (rounds == number)
                    keys, last = (Route(call.group, problem.keys, wanted, kv_heads, call.device), (number, kv_heads))
                steps.append(Step(queries, keys))
        if not set(call.spec.row_operands) & set(self.masking.operands):
            for step in steps:
                step.tiles = self.tiles(step, self._operands, torch.device("cpu"))
        self._operands = []  # a dense mask is large
        return steps

    def tiles(self, step: Step, operands: Sequence[Tensor | None], where: torch.device) -> Tiles:
        """Classify a step's tiles on the device `where`, which holds `operands`."""
        routes = step.queries, step.keys
        if all(len(route.positions) for route in routes):
            sides = (Side.of(route.positions.to(where), route.borders) for route in routes)
            kinds = self._mask(operands=operands).classify(*sides).cpu()
        else:
            kinds = torch.zeros(1, *(len(route.borders) - 1 for route in routes), dtype=torch.uint8)
        q_positions, kv_positions = (route.positions.to(self.call.device, non_blocking=True) for route in routes)
        return Tiles(q_positions, kv_positions, step.queries.borders, step.keys.borders, kinds)


@functools.lru_cache(maxsize=16)
def _slot(call: Call, digest: tuple[int, ...]) -> list[Plan]:
    return []


def plan_for(call: Call, operands: Sequence[Tensor], digest: tuple[int, ...]) -> Plan:
    """The plan, made once for all the layers and passes that share a mask. `digest` names its data."""
    slot = _slot(call, digest)
    if not slot:
        with torch.device("cpu"):
            slot.append(Plan(call, operands))
            slot[0].steps  # noqa: B018
    return slot[0]
