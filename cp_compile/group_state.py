"""What a process keeps for one context-parallel group from call to call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile import roll_call
from cp_compile import torch_internals as internals
from cp_compile.checksum import Ledger
from cp_compile.errors import RankFailureError
from cp_compile.watch import Watch


def is_on_host(x: Tensor) -> bool:
    return x.is_cpu


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))  # type: ignore[misc]


@dataclass
class History:
    """Of a parameter or a buffer."""

    first_check: int  # which tells it from the same parameter of another block
    version: int
    calls: int = 0


class GroupState:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.watch, self.backends = Watch(group), backends_of(group)
        self._name, self._rank, self._ranks = group.group_name, group.rank(), dist.get_process_group_ranks(group)
        self._timeout = internals.timeout_of(group)
        #: Checks passed so far. They number the calls alike on all ranks.
        self.checks = 0
        #: Waits for a header that is on its way, and compares it. No other collective may start before that.
        self.precondition: Callable[[], None] | None = None
        #: Facts whose checksums were still on a device when the ranks compared the rest.
        self.unverified: dict[Any, Any] = {}
        #: A `History` for each parameter and buffer.
        self.histories = WeakIdKeyDictionary()
        #: The device types for which the ranks have set up their connections. Gloo does so when it is made.
        self.connected = {device for device, backend in self.backends.items() if backend == "gloo"}
        self.ledger = Ledger()

    def settle(self) -> None:
        check, self.precondition = self.precondition, None
        if check:
            check()

    @functools.cached_property
    def hosts(self) -> dist.ProcessGroup | None:
        """The same ranks over gloo, for a group that takes no CPU tensors. Its messages pass the devices' queues by."""
        if "cpu" in self.backends:
            return None
        self.watch.meet_to_connect()
        store = dist.PrefixStore(f"{self._name}/{self._ranks[0]}/hosts", roll_call.current().store.clone())
        try:
            hosts = internals.gloo_group(store, self._rank, len(self._ranks), self._timeout)
        except RuntimeError as error:
            raise RankFailureError(
                "cp_compile: the ranks compare notes over gloo, which could not connect. Set GLOO_SOCKET_IFNAME to a "
                "network interface over which the hosts reach each other, such as that of NCCL_SOCKET_IFNAME."
            ) from error
        self.watch.close_too(hosts)
        return hosts


_states: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()


def state_of(group: dist.ProcessGroup) -> GroupState:
    if (state := _states.get(group)) is None:
        state = _states[group] = GroupState(group)
    return state
