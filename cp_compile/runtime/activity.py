"""How FLOPs are divided among the ranks, and whose work the ops that run just now are. ``measure`` reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cp_compile.comm.state import process_state
from cp_compile.compat.autograd import backward_task


class Work(NamedTuple):
    """How a piece of a program divides its FLOPs."""

    #: For each source line that runs replicated, its share of what one rank computes. The rest is sharded.
    replicated: Mapping[str, float]
    ranks: int


@dataclass
class Flops:
    """Those that one device would run."""

    sharded: float = 0
    #: By the source line that every rank runs in full.
    replicated: dict[str, float] = field(default_factory=dict)

    def add(self, count: float, line: str | None = None) -> None:
        """With no line they are sharded."""
        if line is None:
            self.sharded += count
        else:
            self.replicated[line] = self.replicated.get(line, 0) + count

    def include(self, other: Flops) -> None:
        for line, count in (*other.replicated.items(), (None, other.sharded)):
            self.add(count, line)

    @property
    def sharded_share(self) -> float:
        total = self.sharded + sum(self.replicated.values())
        return self.sharded / total if total else 1.0

    def on_one_rank(self, ranks: int) -> Work:
        total = self.sharded / ranks + sum(self.replicated.values())
        return Work({line: count / total for line, count in self.replicated.items()}, ranks)

    def describe_lines(self, most: int = 10) -> list[str]:
        """The costliest of the replicated ones, each with its share of all FLOPs."""
        total = self.sharded + sum(self.replicated.values())
        costliest = sorted(self.replicated.items(), key=lambda item: -item[1])[:most]
        return [f"{count / total:.1%} at {line}" for line, count in costliest]


class Prefixes(NamedTuple):
    """What one call of a graph shared."""

    tokens: int
    computed: int
    #: Why that is all of them.
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason:
            return f"nothing, since {self.reason}"
        return f"{self.computed} of {self.tokens} tokens were computed, {self.tokens / self.computed:.2f}x fewer"


class Activity:
    def __init__(self) -> None:
        #: Each `measure` that is open collects here what graphs share.
        self.listeners: list[list[Prefixes]] = []
        #: None stands for plain eager code.
        self.work: Work | None = None
        self._in_backward: tuple[int, Work] | None = None

    def current(self) -> Work | None:
        is_running = self._in_backward and self._in_backward[0] == backward_task()
        return self.work or (self._in_backward[1] if self._in_backward and is_running else None)

    @contextlib.contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        before, self.work = self.work, work
        try:
            yield
        finally:
            self.work = before

    def follow(self, node: Any, work: Work) -> None:
        """Count an autograd node's backward as `work` too."""

        def begin(_: Any) -> None:
            self._in_backward = backward_task(), work

        def end(*_: Any) -> None:
            self._in_backward = None

        node.register_prehook(begin)
        node.register_hook(end)


activity = process_state.part(Activity)
