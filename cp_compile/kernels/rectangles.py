"""Covers the tiles that have work with few rectangles, each of which is one call of a dense kernel."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cp_compile.kernels.interface import ALL, Kind, Tiles


class Rectangle(NamedTuple):
    batch: slice
    rows: slice
    columns: slice
    kind: Kind


class Limits(NamedTuple):
    """What a kernel takes. Sizes are the most tiles down and across."""

    full: tuple[int, int]
    partial: tuple[int, int]
    takes_causal_squares: bool


#: A kind, with the top, bottom, left and right in tiles.
_Block = tuple[Kind, int, int, int, int]


def cover(tiles: Tiles, limits: Limits) -> list[Rectangle]:
    """Each tile with work lies in one rectangle. No FULL tile lies in a PARTIAL one."""
    if limits not in tiles.derived:
        kinds = tiles.kinds.numpy().copy()
        if not limits.takes_causal_squares:
            kinds[kinds == Kind.CAUSAL] = Kind.PARTIAL
        alike = bool((kinds == kinds[0]).all())
        lanes = [(ALL, kinds[0])] if alike else [(slice(b, b + 1), lane) for b, lane in enumerate(kinds)]
        rows, columns = tiles.q_borders, tiles.kv_borders
        tiles.derived[limits] = [
            Rectangle(batch, slice(rows[top], rows[bottom]), slice(columns[left], columns[right]), kind)
            for batch, lane in lanes
            for kind, top, bottom, left, right in itertools.chain(_causal_squares(lane), _uniform_blocks(lane, limits))
        ]
    return tiles.derived[limits]


def _causal_squares(kinds: np.ndarray) -> Iterator[_Block]:
    """The largest ones. Their tiles become EMPTY."""
    height, width = kinds.shape
    for i, j in np.argwhere(kinds == Kind.CAUSAL).tolist():
        n = 0
        while i + n < height and j + n < width and kinds[i + n, j + n] == Kind.CAUSAL:
            if (kinds[i + n, j : j + n] != Kind.FULL).any():
                break
            kinds[i + n, j : j + n + 1] = Kind.EMPTY
            n += 1
        if n:
            yield Kind.CAUSAL, i, i + n, j, j + n


def _uniform_blocks(kinds: np.ndarray, limits: Limits) -> Iterator[_Block]:
    """Runs of one kind, joined with like runs in the rows below."""
    most = {Kind.FULL: limits.full, Kind.PARTIAL: limits.partial}
    tops: dict[tuple[Kind, int, int], int] = {}
    for i, row in enumerate([*kinds, np.zeros_like(kinds[0])]):
        runs = dict.fromkeys(_runs(row, most), i)
        for (kind, left, right), top in tops.items():
            if (kind, left, right) in runs and i - top < most[kind][0]:
                runs[kind, left, right] = top
            else:
                yield kind, top, i, left, right
        tops = runs


def _runs(row: np.ndarray, most: Mapping[Kind, tuple[int, int]]) -> Iterator[tuple[Kind, int, int]]:
    """One that is too wide is cut at multiples of the limit, so that its pieces line up with those of other rows."""
    changes = np.flatnonzero(np.diff(row, prepend=Kind.EMPTY, append=Kind.EMPTY)).tolist()
    for start, stop in itertools.pairwise(changes):
        if (kind := Kind(row[start])) != Kind.EMPTY:
            width = most[kind][1]
            cuts = range(start - start % width + width, stop, width) if stop - start > width else ()
            yield from ((kind, left, right) for left, right in itertools.pairwise([start, *cuts, stop]))
