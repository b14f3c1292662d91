"""The ways in which a graph can save memory, and how much it then needs, as formulas of its sizes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy

from cp_compile.ir.sizes import NOMINAL_LENGTH

#: The factor by which the sequence is longer than the traced one.
STRETCH = sympy.Symbol("stretch", positive=True)
#: A prediction may be a tenth off, so it fits a budget only with that much to spare.
MARGIN = 1.1


class MemoryPlan(NamedTuple):
    """Shares count from the start of the forward pass, since what is saved there is held the longest."""

    recomputed: float = 0.0
    is_tiled: bool = False
    offloaded: float = 0.0
    #: Whether what is offloaded comes back ahead of its use, and so is on the device for longer.
    prefetches: bool = True

    def __str__(self) -> str:
        if self.offloaded:
            return f"recompute in tiles, and offload {self.offloaded:.0%}" + " with no prefetch" * (not self.prefetches)
        if self.is_tiled:
            return "recompute in tiles"
        return f"recompute {self.recomputed:.0%}" if self.recomputed else "save"


_SHARES = (0.25, 0.5, 0.75, 1.0)
SAVE, TILE = MemoryPlan(), MemoryPlan(1.0, True)
#: The fastest first.
PLANS: tuple[MemoryPlan, ...] = (
    SAVE,
    *map(MemoryPlan, _SHARES),
    TILE,
    *(TILE._replace(offloaded=share) for share in _SHARES),
)
PLANS += (PLANS[-1]._replace(prefetches=False),)


class Usage(NamedTuple):
    """The bytes that one rank needs for a call and its backward pass, beyond those that it held before."""

    peak: int = 0  # of activations
    peak_with_gradients: int = 0  # and of the parameters' new gradients
    kept: int = 0  # from the end of the forward pass to the backward pass
    returned: int = 0  # the outputs among those
    host: int = 0

    def scaled(self, factor: float) -> "Usage":
        return Usage(*(int(x * factor) for x in self))

    @staticmethod
    def of_step(calls: Sequence["Usage"]) -> "Usage":
        """Of calls that all run ahead of one backward pass."""
        held = list(itertools.accumulate((call.kept for call in calls), initial=0))
        peak = max((before + call.peak for before, call in zip(held, calls)), default=0)
        with_gradients = max((before + call.peak_with_gradients for before, call in zip(held, calls)), default=0)
        return Usage(peak, with_gradients, held[-1], sum(x.returned for x in calls), sum(x.host for x in calls))


@dataclass(frozen=True, eq=False)
class Footprint:
    """Of one graph under one plan. Each array counts, along its last axis, the buffers of each size."""

    sizes: Sequence[sympy.Expr]
    activations: np.ndarray  # at each moment
    gradients: np.ndarray
    kept: np.ndarray
    returned: np.ndarray
    host: np.ndarray

    def usage(self, size_values: Mapping[sympy.Expr, int]) -> Usage:
        values = np.array([size_values[size] for size in self.sizes], np.int64)
        activations = self.activations @ values
        peaks = activations.max(), (activations + self.gradients @ values).max()
        return Usage(
            *(max(0, int(x)) for x in (*peaks, self.kept @ values, self.returned @ values, self.host @ values))
        )


def usages(
    footprints: Sequence[Footprint], symbols: Mapping[Any, int], is_checkpointed: bool, stretch: Any = 1
) -> dict[MemoryPlan, Usage]:
    """Given a footprint for each of `PLANS`. A size that only the data can tell counts as a typical length.

    Under a checkpoint, or other hooks for saved tensors, only the outputs stay for the backward pass.
    """
    sizes = {size for footprint in footprints for size in footprint.sizes}
    known = {x: sympy.Integer(symbols.get(x, NOMINAL_LENGTH)) for size in sizes for x in size.free_symbols}
    known[STRETCH] = sympy.Rational(stretch)
    values = {size: int(size.xreplace(known)) for size in sizes}
    found = {plan: footprint.usage(values) for plan, footprint in zip(PLANS, footprints)}
    return {plan: x._replace(kept=x.returned) for plan, x in found.items()} if is_checkpointed else found


def budget_for(peak: int) -> int:
    return math.ceil(MARGIN * peak)


def fits(peak: float, budget: int) -> bool:
    return MARGIN * peak <= budget
