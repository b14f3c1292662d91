"""Which tokens a rank works on, and which it lends to the ranks that work on them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile.attention.schedule import Cells
from cp_compile.comm.group import Group
from cp_compile.comm.transfer import upload
from cp_compile.kernels.interface import TILE


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The integers of several ranges, end to end."""
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


class Tokens:
    """The tokens of one buffer: some cells, end to end, each cut into blocks."""

    def __init__(self, cells: Cells, numbers: np.ndarray, device: torch.device) -> None:
        sizes, self.cells, self.device = cells.sizes[numbers], numbers, device
        self.positions = torch.from_numpy(ranges(cells.borders[numbers], sizes))
        #: The first row of each cell, and its number of blocks.
        self.rows, self.blocks = sizes.cumsum() - sizes, -(-sizes // TILE)
        starts = np.repeat(self.rows, self.blocks) + TILE * ranges(np.zeros_like(sizes), self.blocks)
        self.borders = [*starts.tolist(), len(self.positions)]

    @staticmethod
    def held(cells: Cells, group: Group, device: torch.device) -> Tokens:
        """Those of the rank's own tensors."""
        return Tokens(cells, np.flatnonzero(cells.held(group.size)[group.rank]), device)

    @functools.cached_property
    def device_positions(self) -> Tensor:
        return upload(self.positions, self.device)


class Runs(NamedTuple):
    """One end of an exchange: runs of consecutive rows of a buffer, in the order in which they travel."""

    peer: np.ndarray
    row: np.ndarray
    rows: np.ndarray
    head: np.ndarray
    heads: np.ndarray
    length: int  # of the buffer

    @staticmethod
    def of(peer: np.ndarray, row: np.ndarray, rows: np.ndarray, heads: Sequence[range], length: int) -> Runs:
        """From an entry for each cell. `heads` is by peer."""
        continues = (peer[1:] == peer[:-1]) & (row[1:] == (row + rows)[:-1])
        first = np.flatnonzero(np.concatenate([[True], ~continues])[: len(peer)])
        spans = np.array([(part.start, len(part)) for part in heads])[peer[first]]
        return Runs(peer[first], row[first], np.add.reduceat(rows, first), spans[:, 0], spans[:, 1], length)

    def without_heads(self) -> Runs:
        return self._replace(head=np.zeros_like(self.head), heads=np.ones_like(self.heads))


class Route:
    """One exchange, as one rank sees it. Rank r receives the cells ``wanted[r]``, for the heads ``heads[r]``.

    Its buffer has them grouped by owner, as they arrive, or else `in_sequence`.
    """

    def __init__(
        self, group: Group, cells: Cells, own: Tokens, wanted: np.ndarray, heads: Sequence[range], in_sequence: bool
    ) -> None:
        assert cells.owners is not None
        self.group, self.heads, self.in_sequence = group, len(heads[group.rank]), in_sequence
        takers, given = np.nonzero(wanted[:, own.cells])
        self.given = Runs.of(takers, own.rows[given], cells.sizes[own.cells[given]], heads, len(own.positions))

        mine = np.flatnonzero(wanted[group.rank])
        order = np.argsort(cells.owners[mine], kind="stable")
        arriving = mine[order]
        self.tokens = Tokens(cells, mine if in_sequence else arriving, own.device)
        rows = self.tokens.rows[order] if in_sequence else self.tokens.rows
        from_zero = [range(self.heads)] * group.size
        self.taken = Runs.of(cells.owners[arriving], rows, cells.sizes[arriving], from_zero, len(self.tokens.positions))
        #: The layouts of the messages that begin with this route.
        self.messages: dict[Any, Any] = {}

    @functools.cached_property
    def without_heads(self) -> Route:
        """The same for a tensor that every taker needs in full. It has one head."""
        route = copy.copy(self)
        route.given, route.taken, route.heads = self.given.without_heads(), self.taken.without_heads(), 1
        return route
