"""Chooses each call's memory plan. A step may be many graphs, so a ledger notes what the others hold and will need.

It reads sizes and the order of calls, and never the memory that is really in use. So all ranks choose alike, unless
only some of them hold on to a call whose backward pass never runs. Their programs' hashes then differ.
"""

from __future__ import annotations

import enum
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cp_compile.comm.group import Group
from cp_compile.compat.autograd import compiled_backward, has_saved_tensor_hooks, in_backward, next_node
from cp_compile.compat.tensors import is_faking
from cp_compile.errors import MemoryBudgetError
from cp_compile.ir.footprint import PLANS, SAVE, TILE, Footprint, MemoryPlan, Usage, budget_for, fits, usages
from cp_compile.ir.sizes import in_units


class Role(enum.Enum):
    """Of a graph in its step."""

    WHOLE = "for all that one can tell, no other graph adds to the step"
    PART = "others may follow it"
    PIECE = "DDP has cut it from a larger one, all of whose pieces choose their plans before the first runs"


class Demand(NamedTuple):
    """What one call would need."""

    graph: int  # it stays the same when the graph is compiled again
    usages: Mapping[MemoryPlan, Usage]
    role: Role
    is_checkpointed: bool

    @property
    def size(self) -> int:
        return max(1, self.usages[SAVE].peak)


class _Call:
    """It lives as long as the autograd node that will run its backward pass."""

    def __init__(self, demand: Demand, plan: MemoryPlan) -> None:
        self.demand, self.plan = demand, plan


def cannot_be_met(budget: int, least: int) -> MemoryBudgetError:
    needed = budget_for(least)
    return MemoryBudgetError(
        f"cp_compile: memory_budget is {in_units(budget)}, but the least that can be met is {in_units(needed)}. "
        f"Set memory_budget={needed} or more, use more ranks, or shorten the batch."
    )


class Ledger:
    def __init__(self) -> None:
        #: The calls that await their backward pass, in order.
        self._open: weakref.WeakKeyDictionary[_Call, None] = weakref.WeakKeyDictionary()
        self._is_growing = False
        #: For each graph, the last step in which it took part.
        self._steps: dict[int, Sequence[Demand]] = {}
        #: The plans that each graph has run with, and the one of its last call at each size in this step.
        self._used: dict[int, set[MemoryPlan]] = {}
        self._last: dict[tuple[int, int], MemoryPlan] = {}

    def choose(self, demand: Demand, budget: int) -> MemoryPlan:
        """The fastest plan that fits, or the next one if that saves a compile.

        Under checkpoints, all like calls of a step take one plan, since a second run must save what the first did.
        """
        is_repeat = in_backward() or (demand.is_checkpointed and self._open)
        if is_repeat and (demand.graph, demand.size) in self._last:
            return self._last[demand.graph, demand.size]
        self.check(demand, budget)
        held = sum(call.demand.usages[call.plan].kept for call in self._open)
        needs = {plan: max(held + demand.usages[plan].peak, self._expected(demand, plan, held)) for plan in PLANS}
        fitting = [plan for plan in PLANS if fits(needs[plan], budget)] or [min(PLANS, key=needs.__getitem__)]
        used = self._used.get(demand.graph, ())
        return next((plan for plan in fitting[:2] if plan in used), fitting[0])

    def check(self, demand: Demand, budget: int) -> None:
        """Raises if no plan could fit this call after the open ones."""
        demands = [*(call.demand for call in self._open), demand]
        least = min(Usage.of_step([x.usages[plan] for x in demands]).peak for plan in PLANS)
        if not fits(least, budget):
            raise cannot_be_met(budget, least)

    def _expected(self, demand: Demand, plan: MemoryPlan, held: int) -> float:
        """The step's peak if it is like the last. In a first step, room is left for whatever may follow."""
        own = demand.usages[plan]
        if step := self._steps.get(demand.graph):
            growth = demand.size / max(x.size for x in step if x.graph == demand.graph)
            return Usage.of_step([own if x.graph == demand.graph else x.usages[plan].scaled(growth) for x in step]).peak
        if demand.role is Role.WHOLE or plan == PLANS[-1]:
            return 0
        return 2 * (held + own.peak) if plan == TILE and demand.role is Role.PART else math.inf

    def enter(self, demand: Demand, plan: MemoryPlan, node: Any) -> None:
        """After a call, with the autograd node of its backward pass if it has one."""
        self._used.setdefault(demand.graph, set()).add(plan)
        if node is None or in_backward():
            return
        if not self._open:
            self._last.clear()
        call = _Call(demand, plan)
        self._open[call], self._is_growing, self._last[demand.graph, demand.size] = None, True, plan
        node.register_prehook(functools.partial(self._leave, call))

    @torch.compiler.disable
    def _leave(self, call: _Call, _: Any) -> None:
        if self._is_growing:
            step = [each.demand for each in self._open]
            self._steps |= dict.fromkeys((demand.graph for demand in step), step)
        self._is_growing = False
        self._open.pop(call, None)


class Demands:
    """Those of one graph, by the values of its symbols."""

    def __init__(self, graph: int, footprints: Sequence[Footprint], symbols: Sequence[Any], role: Role) -> None:
        @functools.lru_cache(16)
        def demand(values: tuple[int, ...], is_checkpointed: bool) -> Demand:
            return Demand(graph, usages(footprints, dict(zip(symbols, values)), is_checkpointed), role, is_checkpointed)

        self._demand = demand

    def at(self, values: Sequence[int]) -> Demand:
        return self._demand(tuple(values), has_saved_tensor_hooks())


@dataclass(eq=False)
class BudgetedGraph:
    """Enters each call in the ledger."""

    compiled: Callable[..., Sequence[Any]]
    budget: int
    plan: MemoryPlan
    demands: Demands
    read_symbols: Callable[[Sequence[Any]], Sequence[int]]
    group: Group

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        if is_faking():
            return self.compiled(*args)
        ledger, demand = self.group.part(Ledger), self.demands.at(self.read_symbols(args))
        if demand.role is Role.PIECE:
            ledger.check(demand, self.budget)
        first_node, outputs = next_node(), self.compiled(*args)
        ledger.enter(demand, self.plan, compiled_backward(outputs, first_node))
        return outputs
