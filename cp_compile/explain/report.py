"""What ``explain`` returns: data that prints as a table and draws a tile map."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cp_compile.attention.cost import Cost
from cp_compile.attention.plan import Plan
from cp_compile.explain.memory import MemoryReport
from cp_compile.ir import expr
from cp_compile.ir.sizes import in_units
from cp_compile.passes.sharding.fallbacks import Fallback
from cp_compile.runtime.activity import Flops, Prefixes


@dataclass(frozen=True)
class AttentionReport:
    """One attention call. Tuples are by rank, and cover the backward pass too if there is one."""

    source: str
    mask: str
    density: float  # the share of the square that lies in tiles with work
    strategy: str
    reason: str
    bytes_sent: tuple[int, ...]
    work: tuple[int, ...]  # query-key pairs, over all heads
    visiting_bytes: int  # the most that any rank holds of other ranks' tensors
    plan: Plan = field(repr=False, compare=False)

    @staticmethod
    def of(source: str, plan: Plan, sent: np.ndarray, is_exact: bool, ranks: int) -> AttentionReport:
        cost, call = plan.cost, plan.call
        mask = "none" if plan.masking.visible is expr.TRUE else repr(plan.masking.visible)
        return AttentionReport(
            source,
            mask if is_exact else f"{mask}, with some values unknown",
            float(plan.problem.work.sum() / (call.widths.batch * call.q_length * call.kv_length)),
            _name(cost) if call.group.size > 1 else "replicated",
            _reason(plan),
            tuple(np.broadcast_to(sent, ranks).tolist()),
            tuple(np.broadcast_to(cost.pairs * len(plan.head_groups), ranks).astype(int).tolist()),
            cost.visiting_bytes,
            plan,
        )

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean."""
        return max(self.work) * len(self.work) / sum(self.work) if any(self.work) else 1.0

    def tile_map(self, head: int = 0) -> np.ndarray:
        """The rank that computes each ``(query cell, key cell)`` for `head`, or -1 where there is no work."""
        schedule, work = self.plan.cost.schedule, self.plan.problem.work
        ranks = np.full(work.shape, -1)
        for rank, (queries, keys) in enumerate(zip(schedule.queries, schedule.keys)):
            if head in schedule.heads[rank]:
                ranks[np.ix_(queries, keys)] = rank
        return np.where(work > 0, ranks, -1)


def _name(cost: Cost) -> str:
    return cost.schedule.strategy + ", balanced" * cost.schedule.balanced


def _reason(plan: Plan) -> str:
    call = plan.call
    if call.group.size == 1:
        return "the sequence is short, or there is one rank"
    if call.q_layout is None:
        return "every rank has the few queries, so the keys stay"
    if call.kv_layout is None:
        return "every rank has the few keys"
    times = (f"{_name(x)} {1e3 * x.seconds:.3g} ms{'' if x.fits else ' (too much memory)'}" for x in plan.candidates)
    return f"{'fastest that fits' if call.spec.strategy == 'auto' else 'set by the user'}; modelled: {'; '.join(times)}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass
class Explanation:
    """One call of the model, with its backward pass if it records gradients."""

    world_size: int
    memory: MemoryReport
    attention: list[AttentionReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    #: Where Dynamo ended a graph early, and why.
    graph_breaks: list[str] = field(default_factory=list)
    #: Eager code counts as replicated, though an op that has a rule stays sharded in a real run.
    flops: Flops = field(default_factory=Flops)
    #: For each graph that takes several rows of tokens.
    prefixes: list[Prefixes] = field(default_factory=list)
    activation_bytes: int = 0  # saved for the backward pass, per rank
    reduced_bytes: int = 0  # all-reduced: parameter gradients, and sums over the sequence
    other_bytes: Any = 0  # by rank: gathers and changes of layout

    @property
    def sharded_share(self) -> float:
        return self.flops.sharded_share

    @property
    def bytes_sent(self) -> tuple[int, ...]:
        """By rank, for all but the all-reduces, whose traffic depends on the backend's algorithm."""
        total = sum((np.array(call.bytes_sent) for call in self.attention), np.zeros(self.world_size, np.int64))
        return tuple((total + self.other_bytes).tolist())

    def __str__(self) -> str:
        lines = [f"cp_compile on {self.world_size} ranks. Bytes are for one rank, the one with the most.", ""]
        calls, memory = collections.Counter(self.attention), self.memory
        rows = [("#", "calls", "strategy", "density", "sent per call", "held", "busiest / mean")]
        notes = []
        for number, (call, count) in enumerate(calls.items(), 1):
            sizes = in_units(max(call.bytes_sent)), in_units(call.visiting_bytes)
            rows.append(
                (str(number), str(count), call.strategy, f"{call.density:.1%}", *sizes, f"{call.imbalance:.2f}")
            )
            notes += ["", f"{number}  at    {call.source}", f"   mask  {call.mask}", f"   why   {call.reason}"]
        lines += [*_table(rows), *notes, ""] if calls else ["No attention was found.", ""]
        totals = [
            ("sent in all", in_units(max(self.bytes_sent))),
            ("all-reduced", in_units(self.reduced_bytes)),
            ("saved activations", in_units(self.activation_bytes)),
            ("memory plan", str(memory.plan)),
            ("peak activations", in_units(memory.activations)),
            ("peak with AdamW", f"{in_units(memory.peak())}, or {in_units(memory.peak(fsdp=True))} under FSDP2"),
            ("offloaded", in_units(memory.host) if memory.host else "nothing"),
            ("sharded FLOPs", f"{self.sharded_share:.1%}"),
            ("graph breaks", str(len(self.graph_breaks) or "none")),
            ("fallback gathers", str(len(self.fallbacks) or "none")),
        ]
        gathers = collections.Counter(self.fallbacks)
        lines += _table(totals)
        lines += [f"  {n} x {x.op} gathers {x.shape}, {in_units(x.bytes)}, at {x.source}" for x, n in gathers.items()]
        lines += [f"  replicated: {line}" for line in self.flops.describe_lines()]
        lines += [f"  graph break: {line}" for line in dict.fromkeys(self.graph_breaks)]
        lines += [f"  shared prefixes: {x}" for x in dict.fromkeys(self.prefixes)]
        return "\n".join(lines)

    __repr__ = __str__

    def plot(self, call: int = 0, head: int = 0, axes: Any = None) -> Any:
        """Draw an attention call's tiles, coloured by the rank that computes them. Returns the figure."""
        try:
            from matplotlib import colormaps
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("Plots need matplotlib: install cp-compile with the extra 'plot'.") from error
        report = self.attention[call]
        problem, axes = report.plan.problem, axes or Figure(figsize=(5, 4), layout="constrained").subplots()
        picture = axes.pcolormesh(
            problem.keys.borders,
            problem.queries.borders,
            np.ma.masked_less(report.tile_map(head), 0),
            cmap=colormaps["turbo"].resampled(self.world_size),
            vmin=-0.5,
            vmax=self.world_size - 0.5,
            rasterized=True,
        )
        axes.set(xlabel="key", ylabel="query", title=report.strategy, aspect="auto")
        axes.invert_yaxis()
        axes.figure.colorbar(picture, ax=axes, label="rank", ticks=range(0, self.world_size, -(-self.world_size // 8)))
        return axes.figure
