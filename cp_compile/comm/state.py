"""What a process keeps from call to call, in one object for each process group."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile.comm.checksum import ChecksumCache
from cp_compile.comm.heartbeat import Heartbeat, start_listening
from cp_compile.comm.watchdog import Watchdog
from cp_compile.compat.distributed import gloo_group, timeout_of
from cp_compile.errors import RankFailureError


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))  # type: ignore[misc]


@dataclass
class History:
    """Of a parameter or a buffer."""

    first_check: int  # which tells it from the same parameter of another block
    version: int
    calls: int = 0


class State:
    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}

    def part[Part](self, kind: type[Part]) -> Part:
        """What a layer above keeps here, such as its plans. It is made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]


class GroupState(State):
    """It goes when its process group does."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        world = dist.group.WORLD or group
        self.heartbeat: Heartbeat = Heartbeat(world) if group is world else state_of(world).heartbeat
        self.watchdog, self.backends = Watchdog(group, self.heartbeat), backends_of(group)
        self._group, self._ranks = weakref.ref(group), dist.get_process_group_ranks(group)
        self._gloo_twin: dist.ProcessGroup | None = None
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
        #: The waits of the all-reduces that the running graph has started, by their numbers in it.
        self.sums_in_flight: dict[int, Callable[[], None]] = {}
        #: Of the full tensors that gathers have made.
        self.gathered_bytes = 0
        self.checksums = ChecksumCache()
        start_heartbeat()

    def settle(self) -> None:
        check, self.precondition = self.precondition, None
        if check:
            check()

    def host_group(self) -> Any:
        """For CPU tensors. A group that takes none gets a twin over gloo, which bypasses the devices' queues."""
        if "cpu" in self.backends:
            return self._group()
        if self._gloo_twin is None:
            self._gloo_twin = self._connect_hosts(self._group())
            self.watchdog.close_too(self._gloo_twin)
        return self._gloo_twin

    def _connect_hosts(self, group: Any) -> dist.ProcessGroup:
        self.watchdog.meet_to_connect()
        store = dist.PrefixStore(f"{group.group_name}/{self._ranks[0]}/hosts", self.heartbeat.store.clone())
        try:
            return gloo_group(store, group.rank(), group.size(), timeout_of(group))
        except RuntimeError as error:
            raise RankFailureError(
                "cp_compile: the ranks compare notes over gloo, which could not connect. Set GLOO_SOCKET_IFNAME to a "
                "network interface over which the hosts reach each other, such as that of NCCL_SOCKET_IFNAME."
            ) from error


#: For what belongs to no group.
process_state = State()
_states: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # the heartbeat's thread may be the first to ask for the world's


def state_of(group: dist.ProcessGroup) -> GroupState:
    with _lock:
        if group not in _states:
            _states[group] = GroupState(group)
        return _states[group]


def gathered_bytes() -> int:
    """In all groups, so far."""
    with _lock:
        return sum(state.gathered_bytes for state in _states.values())


def world_state() -> State:
    return state_of(dist.group.WORLD) if dist.group.WORLD else process_state


def start_heartbeat() -> None:
    """Answer the other ranks from now on, if there are any."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        start_listening(os.getpid(), _current_heartbeat)


def _current_heartbeat() -> Heartbeat | None:
    with contextlib.suppress(ValueError, RuntimeError):  # the world is being made or destroyed
        if (world := dist.group.WORLD) and dist.get_backend(world) != "fake":
            return state_of(world).heartbeat
    return None
