"""``measure``: how much of a real step's work the ranks shared."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.comm.state import gathered_bytes
from cp_compile.compat.tensors import TorchDispatchMode, is_faking, is_wrapper, run_kernel_of
from cp_compile.errors import users_line
from cp_compile.explain.report import in_units
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.flops import flops_of
from cp_compile.runtime.activity import Flops, Prefixes, Work, activity


@dataclass
class Measurement:
    """This rank's view of what ran within ``measure``. It is complete when the block ends."""

    flops: Flops = field(default_factory=Flops)
    #: Of the full tensors that were gathered from shards.
    gathered_bytes: int = 0
    #: For each call of a graph that takes several rows of tokens.
    prefixes: list[Prefixes] = field(default_factory=list)

    @property
    def sharded_share(self) -> float:
        """Of the FLOPs that one device would run."""
        return self.flops.sharded_share

    @property
    def replicated(self) -> dict[str, float]:
        """The FLOPs of each source line that every rank ran in full."""
        return self.flops.replicated

    def __str__(self) -> str:
        lines = [f"{self.sharded_share:.1%} of the FLOPs were sharded, and {in_units(self.gathered_bytes)} gathered."]
        lines += [f"  replicated: {line}" for line in self.flops.describe_lines()]
        return "\n".join([*lines, *(f"  shared prefixes: {x}" for x in dict.fromkeys(self.prefixes))])


@contextlib.contextmanager
def measure() -> Iterator[Measurement]:
    """Count the FLOPs of products, convolutions and attention, in compiled graphs and in eager code alike.

    It communicates nothing, and slows each op by some microseconds.
    """
    measurement, before = Measurement(), gathered_bytes()
    activity.listeners.append(measurement.prefixes)
    try:
        with Meter(measurement.flops):
            yield measurement
    finally:
        activity.listeners.pop()
        measurement.gathered_bytes = gathered_bytes() - before


class Meter(TorchDispatchMode):
    """Sees each op that this rank runs, and asks `activity` whose it is."""

    supports_higher_order_operators = True

    def __init__(self, flops: Flops) -> None:
        super().__init__()
        self._flops = flops

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing under it."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # a subclass goes first, and we then see its ops on plain tensors
        if is_faking() or any(kind not in (Tensor, Parameter) for kind in types):  # a compiler is tracing
            return op(*args, **kwargs)
        if op is ops.by_rows:
            with self:
                return run_kernel_of(op, *args, **kwargs)
        result = op(*args, **kwargs)
        if getattr(op, "overloadpacket", None) in (x.overloadpacket for x in ATTENTION):
            count, is_sharded = attention_ops.flops(op, args)
            self._flops.add(count, None if is_sharded else users_line())
        elif count := flops_of(op, args, kwargs, result):
            self._add(count, activity.current())
        return result

    def _add(self, count: int, work: Work | None) -> None:
        replicated, ranks = work or ({users_line(): 1.0}, 1)
        for line, share in replicated.items():
            self._flops.add(count * share, line)
        self._flops.add(count * (1 - sum(replicated.values())) * ranks)
