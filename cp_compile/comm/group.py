"""A context-parallel group, as a value that compiled graphs can hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from cp_compile.comm import transfer
from cp_compile.comm.state import GroupState, backends_of, process_state, state_of
from cp_compile.comm.transfer import Download
from cp_compile.comm.watchdog import Watchdog, polling
from cp_compile.compat.distributed import resolve_process_group


@dataclass(frozen=True)
class Group:
    """This process's place in a process group. Compiling needs these values, never the group itself."""

    name: str = ""
    rank: int = 0
    size: int = 1

    @staticmethod
    def of(group: dist.ProcessGroup) -> Group:
        return Group(group.group_name, group.rank(), group.size())

    @staticmethod
    def named(name: str) -> Group:
        return Group.of(resolve_process_group(name)) if name else Group()

    @functools.cached_property
    def ranks(self) -> frozenset[int]:
        """Its members' numbers in the world."""
        return frozenset(dist.get_process_group_ranks(resolve_process_group(self.name)))

    @property
    def state(self) -> GroupState:
        return state_of(resolve_process_group(self.name))

    def part[Part](self, kind: type[Part]) -> Part:
        """See `State.part`. A single process has no group, and keeps them for itself."""
        return (self.state if self.name else process_state).part(kind)

    @property
    def watchdog(self) -> Watchdog:
        return self.state.watchdog

    @property
    def can_be_captured(self) -> bool:
        """Whether its collectives of CUDA tensors need nothing of the host."""
        return self.size == 1 or backends_of(resolve_process_group(self.name)).get("cuda") != "gloo"

    def start(self, collective: Callable[..., object], x: Tensor, *args: object) -> Callable[[], None]:
        """Start a collective of ``torch.distributed`` on `x`. The function returned waits for it."""
        group = resolve_process_group(self.name)
        state, on_host = state_of(group), transfer.is_on_host(x)
        state.settle()
        group = state.host_group() if on_host else group
        blocks_host = on_host or state.backends.get(x.device.type) == "gloo"
        return state.watchdog.start(lambda: collective(x, *args, group, async_op=True), blocks_host)

    def wait_for(self, download: Download) -> None:
        """The one place where the host waits for its device, which may itself be waiting for another rank."""
        if not download.poll():
            poll = polling(download.poll, longest_nap=1e-4)
            self.watchdog.wait(poll) if self.size > 1 else poll(math.inf)

    def read(self, x: Tensor) -> Tensor:
        """`x` on the host."""
        if transfer.is_on_host(x):
            return x
        self.wait_for(download := Download(x))
        return download.tensor
