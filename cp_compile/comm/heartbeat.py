"""Lets a waiting rank ask what the others are doing. A thread on each rank answers through the job's store.

That thread blocks until it is asked, so the store hears nothing from a job in which no rank waits long.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from cp_compile.compat.distributed import awaited_collective, collectives_started
from cp_compile.compat.dynamo import COMPILERS
from cp_compile.errors import users_line

#: The fewest seconds between a rank's answers.
INTERVAL = 0.25
_FOR_EVER = timedelta(days=365)


@dataclass
class Progress:
    """How far one rank has come in one group."""

    started: int = 0  # collectives
    meeting: str = ""  # the rendezvous that it waits at
    interruption: str = ""  # what made it leave a pass that the others may still be in
    verdict: str = ""  # why it gave up on the group


class Answer(NamedTuple):
    where: str
    exit_error: str
    progress: Progress
    #: A collective of the program's own that it waits for: the function, the group, and its number in that group.
    blocked_in: tuple[str, str, int] | None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:500].removesuffix(": ")


class Heartbeat:
    """This rank's questions and answers in one world."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self._world, self._rank, self._answered = weakref.ref(world), world.rank(), 0
        self._closed, self._listening = threading.Event(), threading.Lock()
        #: By the name of the group.
        self.progress: dict[str, Progress] = {}
        # A script may destroy its group in a ``finally`` block.
        weakref.finalize(world, lambda: self.close(sys.exc_info()[1])).atexit = False

    @functools.cached_property
    def store(self) -> Any:
        """A connection of its own, which a blocking call of the program does not hold up."""
        if (world := self._world()) is None:
            raise RuntimeError("the default process group has been destroyed")
        prefix = f"cp_compile/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        return dist.PrefixStore(prefix, world.get_group_store().clone())

    def ask(self) -> int:
        number = self.store.add("asked", 1)
        self.store.set(f"question/{number}", "")
        return number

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
        groups = {name: asdict(progress) for name, progress in list(self.progress.items())}
        self.store.set(f"answer/{self._rank}", json.dumps([self._answered, where, exit_error, groups, blocked_in]))

    def listen(self) -> None:
        """Answer until it is closed, or the store has gone."""
        with self._listening, contextlib.suppress(RuntimeError):
            questions = None if self._closed.is_set() else self.store.clone()
            while questions is not None and not self._closed.is_set():
                self._answered = self.store.add("asked", 0)
                self._answer()
                if not self._closed.wait(INTERVAL):
                    questions.wait([f"question/{self._answered + 1}"], _FOR_EVER)
        self._closed.set()

    def close(self, error: BaseException | None) -> None:
        """Stop listening, and leave `error` as this rank's last words. The store must not outlive the world."""
        was_open = not self._closed.is_set()
        self._closed.set()
        with contextlib.suppress(RuntimeError):
            if was_open and self._listening.locked():
                self.ask()  # which wakes the thread
                if self._listening.acquire(timeout=1.0):
                    self._listening.release()
            if was_open and error:
                self.publish(exit_error=describe(error))
        vars(self).pop("store", None)

    def _answer(self) -> None:
        # Without this thread, whose frame would form a cycle that keeps the others' tensors alive.
        me = threading.get_ident()
        stacks = {thread: list(traceback.walk_stack(x)) for thread, x in sys._current_frames().items() if thread != me}
        if any(_module(frame) in COMPILERS for stack in stacks.values() for frame, _ in stack):
            self.store.add("compiling", 1)
        main = stacks.get(threading.main_thread().ident or 0, [])
        awaited = main and awaited_collective(main[0][0])
        self.publish(users_line(main), "", awaited and (*awaited, collectives_started(awaited[1])))


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.cache
def start_listening(process: int, current: Callable[[], Heartbeat | None]) -> None:
    """Start the one thread of this `process`. It serves each world in turn, and `current` finds that."""
    stop = threading.Event()

    def serve() -> None:
        while not stop.wait(INTERVAL):
            if heartbeat := current():
                heartbeat.listen()

    def leave() -> None:
        stop.set()
        if heartbeat := current():
            heartbeat.close(getattr(sys, "last_value", None))  # the exception that nobody caught
        thread.join(1.0)

    thread = threading.Thread(target=serve, name="cp_compile heartbeat", daemon=True)
    thread.start()
    atexit.register(leave)
