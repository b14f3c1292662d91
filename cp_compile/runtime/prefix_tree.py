"""The tree of a batch's shared beginnings, laid out as one sequence in depth-first order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cp_compile.comm.group import Group
from cp_compile.comm.transfer import upload

#: Packing pays if it leaves at most this share of the tokens, and saves at least so many.
MOST_SHARE, LEAST_SAVED = 0.85, 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MULTIPLIER = 1_000_003


class PrefixTree:
    """Two tokens are one node if they stand in one column, and their rows' keys are equal up to there."""

    def __init__(self, keys: Sequence[Tensor], group: Group) -> None:
        """Each key is ``(rows, length, ...)``. Hashes only put the rows in order, so a collision changes no result."""
        self.shape, self._device = tuple(keys[0].shape[:2]), keys[0].device
        rows, length = self.shape
        bits = [_bits(key.to(self._device)) for key in keys]
        hashes = functools.reduce(lambda total, x: total * _MULTIPLIER + x, (x.sum(2) for x in bits))
        texts = [row.tobytes() for row in group.read(hashes).numpy()]
        self._order = sorted(range(rows), key=texts.__getitem__)
        order = upload(torch.tensor(self._order, device="cpu"), self._device)
        differences = functools.reduce(torch.logical_or, ((x[order[1:]] != x[order[:-1]]).any(2) for x in bits))
        differs = group.read(differences).numpy()
        #: For each row in that order, how many tokens it shares with the one before.
        self._shared = [0, *np.where(differs.any(1), differs.argmax(1), length).tolist()]
        self.size = rows * length - sum(self._shared)
        #: What further keys have made of it, for as long as it lives.
        self.refinements: dict[Hashable, Any] = {}

    @property
    def pays(self) -> bool:
        total = self.shape[0] * self.shape[1]
        return self.size <= min(MOST_SHARE * total, total - LEAST_SAVED)

    @property
    def inputs(self) -> tuple[int, Tensor, Tensor, Tensor]:
        """What a packed graph takes."""
        return self.size, self.nodes, self.tokens, self.ends

    def refined(self, keys: Sequence[Tensor], group: Group) -> PrefixTree:
        """The tree in which rows also agree in `keys`."""
        tree = PrefixTree([self.nodes, *keys], group) if keys else self
        return self if tree.size == self.size else tree

    @functools.cached_property
    def nodes(self) -> Tensor:
        """``(rows, length)``: each token's place in the packed sequence."""
        nodes, previous = np.empty(self.shape, np.int64), 0
        for row, shared, start, stop in self._branches():
            nodes[row, :shared], nodes[row, shared:] = nodes[previous, :shared], np.arange(start, stop)
            previous = row
        return self._on_device(nodes)

    @functools.cached_property
    def tokens(self) -> Tensor:
        """For each node, one of its tokens, as an index into the flattened batch."""
        length = self.shape[1]
        return self._on_device(
            np.concatenate([row * length + np.arange(shared, length) for row, shared, *_ in self._branches()])
        )

    @functools.cached_property
    def ends(self) -> Tensor:
        """For each node, the first one after it that does not descend from it."""
        ends, by_column = np.empty(self.size, np.int64), np.full(self.shape[1], self.size)
        for _, shared, start, stop in reversed(self._branches()):
            ends[start:stop] = by_column[shared:]
            by_column[shared:] = start
        return self._on_device(ends)

    def _branches(self) -> list[tuple[int, int, int, int]]:
        """Each row, its shared tokens, and where its others start and stop in the packed sequence."""
        borders = itertools.accumulate((self.shape[1] - shared for shared in self._shared), initial=0)
        return [(*row, *span) for row, span in zip(zip(self._order, self._shared), itertools.pairwise(borders))]

    def _on_device(self, x: np.ndarray) -> Tensor:
        with torch.inference_mode(False):  # a graph may save it
            return upload(torch.from_numpy(x), self._device)


def _bits(key: Tensor) -> Tensor:
    key = key.detach()
    key = torch.view_as_real(key) if key.is_complex() else key
    return key.view(_INTEGERS[key.element_size()]).reshape(*key.shape[:2], -1)
