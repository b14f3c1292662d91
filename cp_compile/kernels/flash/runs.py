"""Tile lists as the kernels read them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cp_compile.comm.transfer import upload
from cp_compile.kernels.flash.template import Runs
from cp_compile.kernels.flash.tensors import constant
from cp_compile.kernels.interface import TILE, Kind, Tiles


def runs_of(tiles: Tiles, by_keys: bool) -> Runs:
    """The runs of each query block, or of each key block, on the device. Made once per `tiles`."""
    key = (__name__, by_keys)
    if key not in tiles.derived:
        kinds, outer, inner = tiles.kinds, tiles.q_borders, tiles.kv_borders
        if by_keys:
            kinds, outer, inner = kinds.mT, inner, outer
        tables = list_runs(kinds, outer, inner)
        blocks, offsets, bounds = (upload(table.int(), tiles.q_positions.device) for table in tables)
        ragged = inner[-1] != TILE * (len(inner) - 1)
        tiles.derived[key] = Runs(blocks, offsets, bounds, constant(int(len(kinds) > 1)), constant(ragged))
    return tiles.derived[key]


def list_runs(
    kinds: Tensor, outer_borders: Sequence[int], inner_borders: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Join neighbouring tiles into runs, each of which is one pipelined loop over evenly spaced rows.

    A run is plain if its tiles are FULL and `TILE` long, and otherwise masked. Only its last tile may be
    short, so no step of a kernel crosses a border. Returns:

    - ``blocks[i]``: start and stop of an outer block. The busiest come first, so that none is left for last.
    - ``offsets``: for each (batch entry, i, plain or masked) in turn, the number of its first run.
    - ``bounds[run]``: start and stop in the inner buffer.
    """
    outer, inner = torch.tensor(outer_borders, device="cpu"), torch.tensor(inner_borders, device="cpu")
    order = kinds.count_nonzero((0, 2)).argsort(descending=True, stable=True)
    kinds, is_long = kinds[:, order], inner.diff() == TILE
    plain = (kinds == Kind.FULL) & is_long
    member = torch.stack([plain, (kinds != Kind.EMPTY) & ~plain], 2)
    joined = member[..., :-1] & member[..., 1:] & is_long[:-1]
    first, last = member & ~pad(joined, (1, 0)), member & ~pad(joined, (0, 1))
    blocks = torch.stack([outer[order], outer[order + 1]], 1)
    bounds = torch.stack([inner[first.nonzero()[:, -1]], inner[last.nonzero()[:, -1] + 1]], 1)
    return blocks, pad(first.sum(-1).flatten().cumsum(0), (1, 0)), bounds
