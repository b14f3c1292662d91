"""A step's peak memory on one rank, from the footprints of its graphs."""

import bisect
import collections
import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch import Tensor

from cp_compile.ir.footprint import PLANS, SAVE, Footprint, MemoryPlan, Usage, budget_for, fits, usages
from cp_compile.options import parse
from cp_compile.runtime.budget import cannot_be_met

#: How many times FSDP2 holds a unit's parameters at once. The root's stay gathered, and have a gradient and its
#: message. A block has those too, and the next block arrives in a buffer of its own.
_ROOT_COPIES, _BLOCK_COPIES = 3, 5
_LONGEST = 1 << 32


@dataclass
class MemoryReport:
    """Bytes are for the rank with the most. They are counted on fake tensors, with modelled workspaces."""

    world_size: int
    plan: MemoryPlan = SAVE
    #: The longest sequence that attention was given.
    length: int = 0
    #: For each call of a graph, its footprint under each plan, and whether a checkpoint drops what it saves.
    _calls: list[tuple[list[Footprint], bool]] = field(default_factory=list, repr=False)
    #: The parameters and buffers by their ids, each with the name of its block.
    _state: dict[int, tuple[str, Tensor]] = field(default_factory=dict, repr=False)

    @property
    def activations(self) -> int:
        """Their peak, which is what ``memory_budget`` bounds."""
        return self._usages()[self.plan].peak

    @property
    def host(self) -> int:
        """What is offloaded."""
        return self._usages()[self.plan].host

    def peak(self, fsdp: bool = False, optimizer_states: int = 2) -> int:
        """On the device, with parameters, gradients and so many tensors of optimizer state for each parameter.

        With `fsdp`, FSDP2 shards those over the ranks, with a unit for each numbered block and one for the rest.
        """
        return self._resident(fsdp, optimizer_states) + _of_step(self._usages()[self.plan], fsdp)

    def least_budget(self, host: Any = None) -> int:
        """The least ``memory_budget`` that can be met, with so much memory for each rank on the `host`."""
        return budget_for(min(x.peak for x in self._usages().values() if x.host <= _on_host(host)))

    def longest_sequence(self, device: Any, host: Any = None, fsdp: bool = False, optimizer_states: int = 2) -> int:
        """For this batch size, under any plan, given a rank's memory on its `device` and on the `host`.

        Each is a number of bytes or a text such as ``"80GiB"``. With ``host=0`` nothing is offloaded.
        """
        room = _bytes(device, "device") - self._resident(fsdp, optimizer_states)

        def is_too_long(length: int) -> bool:
            found = self._usages(Fraction(length, self.length)).values()
            return not any(fits(_of_step(x, fsdp), room) and x.host <= _on_host(host) for x in found)

        if not self.length:
            raise ValueError("cp_compile: the model has no attention, so its sequence is unknown.")
        return bisect.bisect_left(range(1, _LONGEST), True, key=is_too_long)

    def add_call(self, footprints: list[Footprint], is_checkpointed: bool, state: dict[str, Tensor]) -> None:
        self._calls += [(footprints, is_checkpointed)] if footprints else []
        for name, x in state.items():
            block = re.match(r".*?\b\d+\b", name)
            self._state.setdefault(id(x), (f"{len(self._calls)} {block[0]}" if block else "", x))

    def choose_plan(self, budget: int) -> MemoryPlan:
        found = self._usages()
        if not fits(least := min(x.peak for x in found.values()), budget):
            raise cannot_be_met(budget, least)
        return next(plan for plan in PLANS if fits(found[plan].peak, budget))

    def _usages(self, stretch: Any = 1) -> dict[MemoryPlan, Usage]:
        calls = [usages(footprints, {}, is_checkpointed, stretch) for footprints, is_checkpointed in self._calls]
        return {plan: Usage.of_step([call[plan] for call in calls]) for plan in PLANS}

    def _resident(self, fsdp: bool, optimizer_states: int) -> int:
        units = collections.Counter[str]()
        for block, x in self._state.values():
            units[block] += x.numel() * x.element_size()
        trained = sum(x.numel() * x.element_size() for _, x in self._state.values() if x.requires_grad)
        if not fsdp:
            return units.total() + optimizer_states * trained
        sharded = (units.total() + (1 + optimizer_states) * trained) // self.world_size
        return sharded + _ROOT_COPIES * units.pop("", 0) + _BLOCK_COPIES * max(units.values(), default=0)


def _of_step(usage: Usage, fsdp: bool) -> int:
    """FSDP2 reduces each block's gradients as they come."""
    return usage.peak if fsdp else usage.peak_with_gradients


def _on_host(size: Any) -> float:
    return math.inf if size is None else size and _bytes(size, "host")


def _bytes(size: Any, name: str) -> int:
    return parse({"memory_budget": size}, name)["memory_budget"]
