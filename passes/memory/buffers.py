"""A model of the buffers that Inductor allocates: when each is born and last read, and which are fused away."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import sympy


@dataclass(eq=False)
class Buffer:
    size: sympy.Expr
    first: int
    last: int
    is_gradient: bool = False
    is_input: bool = False
    #: Until a reader needs it in memory, a fused value is only the buffers that it is computed from.
    sources: list[Buffer] | None = None
    is_read: bool = False

    @functools.cached_property
    def is_data(self) -> bool:
        """Whether it follows from a buffer of its own size, and is not just broadcast from smaller ones."""
        return self.sources is None or any(x.size == self.size and x.is_data for x in self.sources)


class Buffers:
    def __init__(self) -> None:
        self.now = 0
        #: It is 0 during the forward pass.
        self.backward_start = 0
        self._all: list[Buffer] = []
        #: For each saved buffer, the fused values that the backward pass stores and that read it.
        self._readers: dict[Buffer, list[Buffer]] = collections.defaultdict(list)

    def new(self, size: sympy.Expr, is_gradient: bool = False, sources: list[Buffer] | None = None) -> Buffer:
        self._all.append(Buffer(size, self.now, self.now, is_gradient, sources=sources))
        return self._all[-1]

    def read(self, buffers: Iterable[Buffer]) -> None:
        """By a kernel of its own, for which they must be in memory."""
        for buffer in buffers:
            self._store(buffer)
            buffer.last = self.now

    def read_fused(self, buffers: Iterable[Buffer], time: int) -> None:
        """A value that the other pass reads is stored, and so is a sum that a later kernel reads again."""
        for buffer in buffers:
            is_saved = buffer.first < self.backward_start <= time
            is_sum = sum(x.size == buffer.size and x.is_data for x in buffer.sources or ()) > 1
            if is_saved or (is_sum and buffer.first < buffer.last < time):
                self._store(buffer)
            if buffer.last < time or not buffer.is_read:
                buffer.last, buffer.is_read = max(buffer.last, time), True
                self.read_fused(buffer.sources or (), time)

    def _store(self, buffer: Buffer) -> None:
        sources, buffer.sources = buffer.sources or [], None
        self.read_fused(sources, buffer.first)
        reached = list(sources)
        for x in reached:
            reached += [source for source in x.sources or () if source not in reached]
            if x.first < self.backward_start <= buffer.first:
                self._readers[x].append(buffer)

    def stored(self) -> list[Buffer]:
        """At the end. A saved buffer with one such reader, of its size, is overwritten by that."""
        for saved, (reader, *others) in self._readers.items():
            if not (others or saved.is_input) and (saved.size, saved.last) == (reader.size, reader.first):
                reader.first = saved.last + 1
        return [x for x in self._all if x.sources is None and x.size != 0]
