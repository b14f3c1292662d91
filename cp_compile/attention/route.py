"""Carries tokens from the ranks that own them to the ranks that work on them, and results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile import collectives
from cp_compile.attention.schedule import Cells
from cp_compile.collectives import Group
from cp_compile.kernels.interface import ALL, TILE

Rows = slice | Tensor


class Cargo(NamedTuple):
    """A tensor with its tokens along `dim`. If it has heads, they are dimension 1."""

    tensor: Tensor
    dim: int = 2
    has_heads: bool = True


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The integers of several ranges, end to end."""
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def _rows(starts: np.ndarray, sizes: np.ndarray, device: torch.device) -> Rows:
    if len(starts) == 0:
        return slice(0, 0)
    if (starts[1:] == (starts + sizes)[:-1]).all():
        return slice(int(starts[0]), int(starts[-1] + sizes[-1]))
    return torch.from_numpy(ranges(starts, sizes)).to(device, non_blocking=True)


class Route:
    """One exchange, as one rank sees it. Rank r receives the cells ``wanted[r]``, in sequence order."""

    def __init__(
        self, group: Group, cells: Cells, wanted: np.ndarray, heads: Sequence[range], device: torch.device
    ) -> None:
        self.group, self.heads = group, [slice(part.start, part.stop) for part in heads]
        wanted = wanted & np.array([[bool(part)] for part in heads])
        me, held, sizes = group.rank, cells.held(group.size), cells.sizes
        self.is_remote = bool((wanted & ~held).any())
        stored = (sizes * held[me]).cumsum() - sizes
        self.rows = [_rows(stored[given], sizes[given], device) for given in wanted & held[me]]
        self.sent = ((wanted & held[me]) @ sizes).tolist()
        self.received = ((held & wanted[me]) @ sizes).tolist()

        mine = np.flatnonzero(wanted[me])
        self.positions = torch.from_numpy(ranges(cells.borders[mine], sizes[mine]))
        offsets = sizes[mine].cumsum() - sizes[mine]
        tiles = [range(start, start + size, TILE) for start, size in zip(offsets.tolist(), sizes[mine].tolist())]
        self.borders = [*(start for cell in tiles for start in cell), len(self.positions)]

        # Tokens arrive grouped by owner.
        arrival = np.argsort(cells.owners[mine], kind="stable") if cells.owners is not None else slice(None)
        self.to_arrival = self.to_sequence = _rows(offsets[arrival], sizes[mine][arrival], device)
        if isinstance(self.to_arrival, Tensor):
            self.to_sequence = self.to_arrival.argsort()

    def _part(self, cargo: Cargo, rank: int) -> Tensor:
        """What `rank` gets of this rank's tokens, tokens first."""
        x = cargo.tensor[:, self.heads[rank]] if cargo.has_heads else cargo.tensor
        return x.movedim(cargo.dim, 0)[self.rows[rank]]

    def send(self, cargo: Cargo) -> Callable[[], Tensor]:
        """Start the transfer. The function returned waits for this rank's buffer."""
        if not self.is_remote:
            return lambda: self._part(cargo, self.group.rank).movedim(0, cargo.dim)
        parts = [self._part(cargo, rank) for rank in range(self.group.size)]
        token = parts[self.group.rank].shape[1:]
        wait = collectives.exchange(self.group, parts, [(count, *token) for count in self.received])
        return lambda: wait().view(sum(self.received), *token)[self.to_sequence].movedim(0, cargo.dim)

    def send_back(self, cargo: Cargo) -> Callable[[], list[tuple[tuple[Rows, ...], Tensor]]]:
        """Start returning a result shaped like this rank's buffer.

        The function returned waits, and gives each result for this rank's tokens with its index there.
        """
        x, dim, has_heads = cargo
        me = self.group.rank

        def index(rank: int) -> tuple[Rows, ...]:
            return (ALL, self.heads[rank], self.rows[rank]) if has_heads else (*[ALL] * dim, self.rows[rank])

        if not self.is_remote:
            return lambda: [(index(me), x)]
        tokens = x.movedim(dim, 0)
        shapes = [[count, *tokens.shape[1:]] for count in self.sent]
        if has_heads:
            for shape, heads in zip(shapes, self.heads):
                shape[2] = heads.stop - heads.start
        wait = collectives.exchange(self.group, tokens[self.to_arrival].split(self.received), shapes)
        return lambda: [
            (index(rank), part.movedim(0, dim))
            for rank, part in enumerate(collectives.unpack(wait(), shapes))
            if len(part)
        ]
