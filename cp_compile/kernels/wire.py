"""How tokens lie in a message: one record per token, which holds that token's part of each tensor.

Tensors here are ``(batch, head, row, ...)``. A message is a flat tensor of bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile.comm.transfer import upload

#: Each tensor's part of a record is padded to a multiple of this many bytes, the widest load of a GPU.
ALIGNMENT = 16
#: The rows that one program of a copy kernel takes.
BLOCK = 64


def padded(size: Any) -> Any:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Field(NamedTuple):
    """What a tensor holds for one batch entry, head and row."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> Field:
        return Field(x.shape[3:], x.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class View(NamedTuple):
    """A tensor within a message."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, message: Tensor) -> Tensor:
        return message.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class Record(NamedTuple):
    """Its fields follow one another, each as ``(batch, head, ...)``."""

    batch: int
    fields: tuple[Field, ...]

    def nbytes(self, heads: Any) -> Any:
        """`heads` is a number or an array."""
        return sum(padded(self.batch * heads * field.nbytes) for field in self.fields)

    def views(self, offset: int, heads: int, rows: int) -> list[View]:
        """The tensors of `rows` records, from the byte `offset` on."""
        views, size = [], self.nbytes(heads)
        for field in self.fields:
            item, width = field.dtype.itemsize, math.prod(field.shape)
            inner = [math.prod(field.shape[dim + 1 :]) for dim in range(len(field.shape))]
            shape, strides = (self.batch, heads, rows, *field.shape), (heads * width, width, size // item, *inner)
            views.append(View(field.dtype, shape, strides, offset // item))
            offset += padded(self.batch * heads * width * item)
        return views


class Piece(NamedTuple):
    """A box within larger tensors: its part of each, and where it starts."""

    tensors: Sequence[Tensor]
    batch: int = 0
    head: int = 0
    row: int = 0

    def within(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """The same box of `buffers`."""
        box = list(buffers)
        for dim, (start, size) in enumerate(zip((self.batch, self.head, self.row), self.tensors[0].shape)):
            if size < box[0].shape[dim]:
                box = [x.narrow(dim, start, size) for x in box]
        return box


@dataclass(frozen=True, eq=False)
class Packing:
    """Where the rows of some tensors stand in a message. A row may stand there any number of times."""

    record: Record
    #: For each run of consecutive rows: its first row, its rows, its first head, its heads and its first byte.
    runs: np.ndarray
    rows: int  # of the tensors
    device: torch.device

    def pieces(self, message: Tensor) -> Iterator[Piece]:
        for views, head, row in self._views:
            yield Piece([view.of(message) for view in views], 0, head, row)

    @functools.cached_property
    def _views(self) -> list[tuple[list[View], int, int]]:
        runs = self.runs.tolist()
        return [(self.record.views(offset, heads, rows), head, row) for row, rows, head, heads, offset in runs]

    @functools.cached_property
    def table(self) -> Tensor:
        """For kernels: where in this table each `BLOCK` of rows finds its first and last run, and then the runs."""
        runs = self.runs[np.argsort(self.runs[:, 0], kind="stable")]
        starts, reach = np.arange(0, self.rows, BLOCK), np.maximum.accumulate(runs[:, 0] + runs[:, 1])
        bounds = np.stack([reach.searchsorted(starts, "right"), runs[:, 0].searchsorted(starts + BLOCK)], 1)
        places = bounds.size + runs.shape[1] * bounds
        return upload(torch.from_numpy(np.concatenate([places.ravel(), runs.ravel()])), self.device)


class Payload(NamedTuple):
    """The part of a message that belongs to one set of tensors."""

    message: Tensor
    packing: Packing
