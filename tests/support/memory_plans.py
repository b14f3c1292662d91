"""Forces a memory plan on small inputs, and notes those that the ledger chooses."""

import contextlib
from unittest import mock

from cp_compile.ir.footprint import PLANS, TILE, MemoryPlan
from cp_compile.passes.memory import schedule
from cp_compile.runtime.budget import Ledger

HALF, RECOMPUTE, OFFLOAD = MemoryPlan(0.5), MemoryPlan(1.0), PLANS[-2]
LEAST = PLANS[-1]
LEVELS = {"half": HALF, "recompute": RECOMPUTE, "tile": TILE, "offload": OFFLOAD, "least": LEAST}
AMPLE = "1TiB"


def small_tiles():
    return mock.patch.object(schedule, "CPU_ROWS", 14)


@contextlib.contextmanager
def following(plan):
    """For a program that has a budget."""
    with small_tiles(), mock.patch.object(Ledger, "choose", lambda *_: plan):
        yield


@contextlib.contextmanager
def noting_calls():
    """The demand and the plan of each call."""
    calls, enter = [], Ledger.enter

    def noted(self, demand, plan, node):
        calls.append((demand, plan))
        enter(self, demand, plan, node)

    with mock.patch.object(Ledger, "enter", noted):
        yield calls
