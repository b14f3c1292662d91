"""Which rank holds which tokens of a sequence."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cp_compile.ir.sizes import Size, as_sympy

#: A sequence with fewer tokens per rank than this stays replicated.
MIN_TOKENS_PER_RANK = 4


@dataclass(frozen=True, eq=False)
class Layout:
    """A sequence cut into runs. Run i ends at ``stops[i]`` and belongs to rank ``owners[i]``.

    A rank stores its runs in order, with no padding. Cutting a symbolic layout guards on where the
    cut falls among the runs of all ranks, so every rank recompiles at the same lengths.
    """

    owners: tuple[int, ...]
    stops: tuple[Size, ...]

    @staticmethod
    def of(runs: Sequence[tuple[int, Size]]) -> Layout:
        """From ``(owner, stop)`` pairs. Empty runs go, and neighbours with one owner join."""
        owners: list[int] = []
        stops: list[Size] = []
        for owner, stop in runs:
            if as_sympy(stop) == as_sympy(stops[-1] if stops else 0):
                continue
            if owners and owners[-1] == owner:
                stops[-1] = stop
            else:
                owners.append(owner)
                stops.append(stop)
        return Layout(tuple(owners), tuple(stops))

    @staticmethod
    def zigzag(length: Size, ranks: int) -> Layout:
        """Rank r owns chunks r and 2P-1-r, which evens out causal work. Shards differ by at most one."""
        front = length // (2 * ranks)
        rising = [(r, (r + 1) * front) for r in range(ranks)]
        falling = [(r, length - r * length // ranks + r * front) for r in reversed(range(ranks))]
        return Layout.of(rising + falling)

    @staticmethod
    def contiguous(length: Size, ranks: int) -> Layout:
        """One run for each rank."""
        return Layout.of([(rank, (rank + 1) * length // ranks) for rank in range(ranks)])

    @staticmethod
    def join(parts: Sequence[Layout]) -> Layout:
        runs, offset = [], 0
        for part in parts:
            runs += [(owner, offset + stop) for owner, stop in zip(part.owners, part.stops)]
            offset = offset + part.length
        return Layout.of(runs)

    @property
    def length(self) -> Size:
        return self.stops[-1] if self.stops else 0

    def runs(self) -> Iterator[tuple[int, Size, Size]]:
        return zip(self.owners, (0, *self.stops), self.stops)

    def stored_runs(self, rank: int) -> Iterator[tuple[Size, Size, Size]]:
        """The start and stop of each of the rank's runs, and the offset at which the rank stores it."""
        offset = 0
        for owner, start, stop in self.runs():
            if owner == rank:
                yield start, stop, offset
                offset = offset + (stop - start)

    def size(self, rank: int) -> Size:
        return sum(stop - start for owner, start, stop in self.runs() if owner == rank)

    def cut(self, start: Size, stop: Size) -> Layout:
        """The layout of ``sequence[start:stop]`` if nothing moves."""
        inner = self.stops[:-1]
        first = 0 if as_sympy(start) == 0 else bisect.bisect_right(inner, start)
        last = len(inner) if as_sympy(stop) == as_sympy(self.length) else bisect.bisect_left(inner, stop)
        stops = [*self.stops[first:last], stop]
        return Layout.of([(owner, end - start) for owner, end in zip(self.owners[first:], stops)])

    def scaled(self, factor: Size) -> Layout:
        """With `factor` entries in the place of each token."""
        return self if as_sympy(factor) == 1 else Layout(self.owners, tuple(stop * factor for stop in self.stops))

    def reversed(self) -> Layout:
        return Layout.of([(owner, self.length - start) for owner, start, _ in list(self.runs())[::-1]])

    def encode(self) -> list[Size]:
        """As an op's argument."""
        return [*self.owners, *self.stops]

    @staticmethod
    def decode(numbers: Sequence[Size]) -> Layout:
        half = len(numbers) // 2
        return Layout(tuple(numbers[:half]), tuple(numbers[half:]))

    def _key(self) -> tuple[Any, ...]:
        return self.owners, tuple(map(as_sympy, self.stops))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True, eq=False)
class Shard:
    """Dimension `dim` is ``outer x sequence``, and each rank holds its part of the sequence.

    `outer` keeps the sequence in sight through a view such as ``(B, S, D) -> (B * S, D)``.
    """

    dim: int
    layout: Layout
    outer: Size = 1
    #: Whether a rank stores its entries in the sequence's order. If not, they cannot be gathered or resharded, and
    #: only ops that ignore positions can take them.
    is_ordered: ClassVar[bool] = True

    @property
    def is_plain(self) -> bool:
        """Whether the dimension is just the sequence, in order."""
        return self.is_ordered and as_sympy(self.outer) == 1

    def at(self, dim: int) -> Shard:
        return dataclasses.replace(self, dim=dim)

    def flattened(self) -> Shard:
        """The same entries on each rank, as one sequence along the dimension. `outer` must be a number."""
        return self if self.is_plain else Shard(self.dim, Layout.join([self.layout] * as_sympy(self.outer)))

    def stores_like(self, other: Shard) -> bool:
        """Whether each rank holds the same entries under both. Their sizes must be numbers."""
        return self == other or (self.outer != other.outer and self.flattened() == other.flattened())

    def shape(self, shape: Sequence[Size], rank: int | None) -> list[Size]:
        """`shape` with the dimension as `rank` holds it, or global if `rank` is None."""
        tokens = self.layout.length if rank is None else self.layout.size(rank)
        return [*shape[: self.dim], self.outer * tokens, *shape[self.dim + 1 :]]

    def expose(self, x: Tensor, tokens: Size) -> Tensor:
        """A view of `x` with the sequence as its own dimension, the first."""
        return x.unflatten(self.dim, (self.outer, tokens)).movedim(self.dim + 1, 0)

    def take(self, full: Tensor, rank: int) -> Tensor:
        """A contiguous copy of the rank's part."""
        factored = full.reshape(*full.shape[: self.dim], self.outer, self.layout.length, *full.shape[self.dim + 1 :])
        runs = [(0, 0, 0), *self.layout.stored_runs(rank)]
        part = torch.cat([factored.narrow(self.dim + 1, start, stop - start) for start, stop, _ in runs], self.dim + 1)
        return part.reshape(self.shape(full.shape, rank)).contiguous()

    def positions(self, rank: int, device: torch.device) -> Tensor:
        """The index along the dimension of each of the rank's entries."""
        return self.at(0).take(torch.arange(self.outer * self.layout.length, device=device), rank)

    def encode(self) -> list[Size]:
        """As an op's argument."""
        return [self.dim, self.outer, *self.layout.encode()]

    @staticmethod
    def decode(numbers: Sequence[Size]) -> Shard:
        dim, outer, *layout = numbers
        return Shard(dim, Layout.decode(layout), outer)

    def _key(self) -> tuple[Any, ...]:
        return self.dim, self.layout, as_sympy(self.outer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shard) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())
