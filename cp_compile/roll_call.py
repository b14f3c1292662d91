"""Lets a waiting rank ask what the others are doing. A thread on each rank answers through the job's store."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from cp_compile import torch_internals as internals

#: Seconds between a rank's looks at the store.
INTERVAL = 0.25
_NOT_THE_USERS = {"torch", "cp_compile", *sys.stdlib_module_names}


@dataclass
class Progress:
    """How far one rank has come in one group."""

    started: int = 0  # collectives
    meeting: str = ""  # the rendezvous that it waits at
    interruption: str = ""  # what made it leave a pass that the others may still be in
    verdict: str = ""  # why it gave up on the group


#: By world, then by the name of the group.
progress_in: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Progress]] = weakref.WeakKeyDictionary()


class Answer(NamedTuple):
    where: str
    exit_error: str
    progress: Progress
    #: A collective of the program's own that it waits for: the function, the group, and its number in that group.
    blocked_in: tuple[str, str, int] | None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:500].removesuffix(": ")


class Roll:
    """The roll calls of one world."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        prefix = f"cp_compile/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        # A connection of its own, which a blocking call of the program does not hold up.
        self.store, self._rank = dist.PrefixStore(prefix, world.get_group_store().clone()), world.rank()
        self._progress, self._answered = progress_in.setdefault(world, {}), 0
        self.store.add("asked", 0)
        self.publish()  # over the last words of an earlier world

    def ask(self) -> int:
        return self.store.add("asked", 1)

    def sightings_of_compiles(self) -> int:
        """It grows whenever a rank of the world is found compiling."""
        return self.store.add("compiling", 0)

    def answers(self, asked: int, group: str, ranks: Iterable[int]) -> dict[int, Answer | None]:
        """None for a rank that has not answered since `asked`. Last words stay valid."""

        def read(key: str) -> Answer | None:
            if not self.store.check([key]):
                return None
            answered, where, exit_error, groups, blocked_in = json.loads(self.store.get(key))
            progress = Progress(**groups.get(group, {}))
            is_valid = answered >= asked or exit_error or progress.verdict
            return Answer(where, exit_error, progress, blocked_in and tuple(blocked_in)) if is_valid else None

        return {rank: read(f"answer/{rank}") for rank in ranks}

    def publish(self, where: str = "", exit_error: str = "", blocked_in: Any = None) -> None:
        groups = {name: asdict(progress) for name, progress in list(self._progress.items())}
        self.store.set(f"answer/{self._rank}", json.dumps([self._answered, where, exit_error, groups, blocked_in]))

    def leave(self, error: BaseException | None) -> None:
        if error:
            with contextlib.suppress(RuntimeError):
                self.publish(exit_error=describe(error))

    def answer(self) -> None:
        asked = int(self.store.get("asked"))
        if asked == self._answered:
            return
        self._answered = asked
        # Without this thread, whose frame would form a cycle that keeps the others' tensors alive.
        me = threading.get_ident()
        stacks = {thread: list(traceback.walk_stack(x)) for thread, x in sys._current_frames().items() if thread != me}
        if any(_module(frame) in internals.COMPILERS for stack in stacks.values() for frame, _ in stack):
            self.store.add("compiling", 1)
        main = stacks.get(threading.main_thread().ident or 0, [])
        awaited = main and internals.awaited_collective(main[0][0])
        places = (
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in main
            if _module(frame).split(".")[0] not in _NOT_THE_USERS and not frame.f_code.co_filename.startswith("<")
        )
        self.publish(
            next(places, "an unknown line"), "", awaited and (*awaited, internals.collectives_started(awaited[1]))
        )


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


_lock = threading.Lock()
_rolls: weakref.WeakKeyDictionary[dist.ProcessGroup, Roll] = weakref.WeakKeyDictionary()


def current() -> Roll:
    world = dist.group.WORLD
    assert world is not None
    with _lock:
        if world not in _rolls:
            _rolls[world] = roll = Roll(world)
            # A script may destroy its group in a ``finally`` block. The store must not outlive the group.
            weakref.finalize(world, lambda: roll.leave(sys.exc_info()[1])).atexit = False
        return _rolls[world]


def attend() -> None:
    """Answer from now on, if this process is a rank."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _start(os.getpid())


@functools.cache
def _start(process: int) -> None:
    stop = threading.Event()

    deserted: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()

    def look(world: dist.ProcessGroup | None) -> None:
        if world is not None and world not in deserted:
            try:
                if dist.get_backend(world) != "fake":
                    current().answer()
            except (AssertionError, ValueError, RuntimeError):  # the world or its store has gone
                deserted.add(world)

    def listen() -> None:
        while not stop.wait(INTERVAL):
            look(dist.group.WORLD)

    def leave() -> None:
        stop.set()
        thread.join(1.0)
        for roll in list(_rolls.values()):
            roll.leave(getattr(sys, "last_value", None))  # the exception that nobody caught

    thread = threading.Thread(target=listen, name="cp_compile roll call", daemon=True)
    thread.start()
    atexit.register(leave)
