"""From a mask and a layout to the pairings of one rank. Every rank derives the same plan, without talking."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile.attention import cost, masking
from cp_compile.attention.route import Route, Tokens
from cp_compile.attention.schedule import Cells, Problem, head_groups, head_parts, key_heads
from cp_compile.attention.sparsity import BUDGET, Mask, Side
from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.group import Group
from cp_compile.comm.transfer import upload
from cp_compile.ir import expr
from cp_compile.ir.expr import TRUE, Expr, apply
from cp_compile.ir.layout import Layout
from cp_compile.ir.spec import Spec
from cp_compile.kernels.choice import KernelOptions
from cp_compile.kernels.interface import TILE, Kind, Tiles

#: The most cells along a side of the square. Longer sequences get larger cells.
MAX_CELLS = 2048


class Call(NamedTuple):
    """All that a plan depends on, but for the values of the mask's operands."""

    spec: Spec
    group: Group
    q_layout: Layout | None  # None if the queries are replicated
    kv_layout: Layout | None
    q_length: int
    kv_length: int
    heads: int
    kv_heads: int
    widths: cost.Widths
    scalars: tuple[int, ...]
    device: torch.device


@dataclass(eq=False)
class Pairing:
    """One query buffer meets one key buffer."""

    queries: Tokens
    keys: Tokens
    has_remote_queries: bool  # whether the queries came along a route, or else are the rank's own
    tiles: Tiles | None = None  # None while they depend on row operands, which may yet have to arrive


class Round(NamedTuple):
    keys: Route | None  # None for the rank's own
    pairings: list[Pairing]


class Plan:
    """Which tiles have work, and the cheapest schedule for them.

    Where a row is soft-masked throughout (see `masking`), the mask opens that row again. It then reads one
    more operand, `soft_masked`, numbered after the call's own.
    """

    def __init__(self, call: Call, operands: Sequence[Tensor | None]) -> None:
        """`operands` are on the host."""
        self.call, self.masking = call, masking.split(call.spec.score)
        needed = set(self.masking.operands) - set(call.spec.row_operands)
        self._operands = [x if i in needed else None for i, x in enumerate(operands)]
        self.predicate = self.masking.visible
        self._soft_masked_rows: Tensor | None = None

        lanes = math.prod(self._mask().lanes)
        cells = min(MAX_CELLS, math.isqrt(4 * BUDGET // lanes) + 1)
        queries, keys = (
            Cells.of(layout, length, TILE * math.ceil(length / cells / TILE))
            for layout, length in ((call.q_layout, call.q_length), (call.kv_layout, call.kv_length))
        )
        sides = [Side.of(torch.arange(x.borders[-1]), x.borders.tolist()) for x in (queries, keys)]
        if self.masking.visible is not self.masking.allowed:
            self._open_soft_masked_rows(*sides)
        self.kinds = self._mask().bound(*sides)
        entries = (self.kinds != Kind.EMPTY).sum(0).numpy() * (call.widths.batch // len(self.kinds))
        work = entries * np.outer(queries.sizes, keys.sizes).astype(np.float64)
        machine, ranks = call.spec.machine, call.group.size
        node = min(machine.ranks_per_node, ranks)
        #: The problem, and all that follows from it, is that of one of these.
        self.head_groups = head_groups(call.heads, call.kv_heads, call.spec.head_groups or 1)
        heads, kv_heads = (span.stop for span in self.head_groups[0])
        self.problem = Problem(ranks, node, heads, kv_heads, queries, keys, work)
        levels = 0 if self._soft_masked_rows is None else call.widths.statistics(call.heads)
        widths = dataclasses.replace(call.widths, row_bytes=call.widths.row_bytes + levels)
        limit = cost.MEMORY_LIMIT if call.spec.head_groups is None else cost.BUDGETED_LIMIT
        self.candidates = cost.candidates(call.spec.strategy, self.problem, widths, machine, limit)
        self.cost = self.candidates[0]
        #: The query heads that this rank computes, and the parts in which kernels take them.
        self.heads = self.cost.schedule.heads[call.group.rank]
        self.head_parts = head_parts(self.heads, self.problem)
        #: Whether results gather over so many rounds that they need float32 on the way.
        self.is_long = self.cost.rounds > 2
        self.kernel_options = KernelOptions(call.spec.kernel, call.spec.sdpa_backends, may_race=ranks > 1)

    def _mask(self, predicate: Expr | None = None, operands: Sequence[Tensor | None] | None = None) -> Mask:
        call, data = self.call, self._operands if operands is None else operands
        return Mask(predicate or self.predicate, data, call.scalars, call.widths.batch, call.heads)

    def _open_soft_masked_rows(self, queries: Side, keys: Side) -> None:
        if any(self._operands[load.value] is None for load in expr.loads(self.predicate)):
            rows = torch.ones(1, 1, self.call.q_length, dtype=torch.bool)  # only their owners can tell
        else:
            rows = self._mask().blind_rows(queries, keys)
            if rows.any() and self.masking.allowed is not TRUE:
                rows = rows & ~self._mask(self.masking.allowed).blind_rows(queries, keys)
        if rows.any():
            lanes = [lane if size > 1 else expr.const(0) for lane, size in zip((expr.B, expr.H), rows.shape)]
            self.is_soft_masked = expr.load(len(self._operands), [*lanes, expr.Q], torch.bool)
            self.predicate = apply("where", self.is_soft_masked, self.masking.allowed, self.predicate)
            self._operands.append(rows)
            self._soft_masked_rows = rows

    @functools.cached_property
    def fingerprint(self) -> int:
        """Of all that the mask's values add to the messages' shapes."""
        return fingerprint(self.problem.work.tobytes() + bytes([self._soft_masked_rows is None]))

    @functools.cached_property
    def soft_masked(self) -> Tensor | None:
        """``(batch lanes, head lanes, queries)``: which rows are soft-masked throughout, if any is."""
        return None if self._soft_masked_rows is None else upload(self._soft_masked_rows, self.call.device)

    @functools.cached_property
    def own_soft_masked_rows(self) -> Tensor:
        """A column of the rank's own rows that are soft-masked in some lane."""
        assert self._soft_masked_rows is not None
        return upload(self._soft_masked_rows.flatten(0, 1).any(0)[self.queries.positions].nonzero(), self.call.device)

    @functools.cached_property
    def queries(self) -> Tokens:
        """The rank's own."""
        return Tokens.held(self.problem.queries, self.call.group, self.call.device)

    @functools.cached_property
    def remote_queries(self) -> Route | None:
        """Brings the queries that ranks work on for others."""
        schedule = self.cost.schedule
        return self._route(self.problem.queries, self.queries, schedule.queries, schedule.heads, schedule.deals_heads)

    @functools.cached_property
    def rounds(self) -> list[Round]:
        schedule, problem, call = self.cost.schedule, self.problem, self.call
        own_keys, owners = Tokens.held(problem.keys, call.group, call.device), problem.keys.owners
        turns = schedule.rounds[:, owners] if owners is not None else np.zeros((1, 1), int)
        kv_heads = [key_heads(part, problem) for part in schedule.heads]
        buffers = [] if schedule.deals_heads else [(self.queries, False)]
        buffers += [(self.remote_queries.tokens, True)] if self.remote_queries else []
        rounds = []
        for number in range(self.cost.rounds):
            # In sequence, a team's own keys make one causal square with its queries.
            in_sequence = schedule.deals_heads and number == 0
            route = self._route(problem.keys, own_keys, schedule.keys & (turns == number), kv_heads, in_sequence)
            keys = route.tokens if route else own_keys
            has_keys = route or not (number or schedule.deals_heads)
            rounds.append(Round(route, [Pairing(queries, keys, kind) for queries, kind in buffers if has_keys]))
        if not set(call.spec.row_operands) & set(self.masking.operands):
            for _, pairings in rounds:
                for pairing in pairings:
                    pairing.tiles = self.tiles(pairing, self._operands, torch.device("cpu"))
        self._operands = []  # a dense mask is large
        return rounds

    def _route(
        self, cells: Cells, own: Tokens, wanted: np.ndarray, heads: Sequence[range], in_sequence: bool
    ) -> Route | None:
        """None if nothing would travel, on any rank."""
        group = self.call.group
        if not self.cost.schedule.deals_heads:
            wanted = wanted & ~cells.held(group.size)
        return Route(group, cells, own, wanted, heads, in_sequence) if wanted.any() else None

    def tiles(self, pairing: Pairing, operands: Sequence[Tensor | None], where: torch.device) -> Tiles:
        """Classify a pairing's tiles on the device `where`, which holds `operands`."""
        queries, keys = buffers = pairing.queries, pairing.keys
        if all(len(tokens.positions) for tokens in buffers):
            if where.type != "cpu":  # the waits within `classify` would not be watched
                self.call.group.read(torch.zeros((), device=where))
            sides = (Side.of(tokens.positions.to(where), tokens.borders) for tokens in buffers)
            kinds = self._mask(operands=operands).classify(*sides).cpu()
        else:
            kinds = torch.zeros(1, len(queries.borders) - 1, len(keys.borders) - 1, dtype=torch.uint8, device="cpu")
        is_lent = ~self.cost.schedule.queries[self.call.group.rank, queries.cells]
        kinds.numpy()[:, np.repeat(is_lent, queries.blocks)] = Kind.EMPTY
        return Tiles(queries.device_positions, keys.device_positions, queries.borders, keys.borders, kinds)


class Plans:
    """A group's plans. Each is made once for all the layers and passes that share a mask."""

    _RECENT = 16

    def __init__(self) -> None:
        self._recent: dict[Hashable, Plan] = {}  # the least recently used first
        #: A CUDA graph reads its plan's tables for as long as it is replayed.
        self._replayed: dict[Hashable, Plan] = {}

    def find(self, key: Hashable, make: Callable[[], Plan], is_replayed: bool) -> Plan:
        plans = self._replayed if is_replayed else self._recent
        if (plan := plans.pop(key, None)) is None:
            with torch.device("cpu"):
                plan = make()
                plan.rounds  # noqa: B018
        plans[key] = plan
        if len(self._recent) > self._RECENT:
            del self._recent[next(iter(self._recent))]
        return plan
