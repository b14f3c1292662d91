"""Finds out, once per process, whether tiles of oneDNN products beat ATen's flash op on this processor.

That op multiplies with MKL, which leaves the widest vectors of some processors unused.
"""

import functools
import timeit
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from cp_compile.ir import expr
from cp_compile.kernels import aten, matmul
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.interface import PRODUCTS, TILE, Kernel, Kind, Scoring, Sums, Tiles, Upstream
from cp_compile.kernels.matmul import onednn_linear

#: The tiles reach about two thirds of their products' rate. Below this lead, compiling them for a race is wasted.
LEAD = 1.5
_ROWS, _COLUMNS = 4096, 2560
_RECTANGLE = matmul.HEIGHT * TILE, matmul.WIDTH * TILE

onednn_tiles: Any = SimpleNamespace(
    forward=functools.partial(matmul.forward, onednn=True), backward=functools.partial(matmul.backward, onednn=True)
)


def _seconds(function: Callable[[], Any]) -> float:
    return min(timeit.repeat(function, number=1, repeat=3))


def trial(kernel: Kernel, dtype: torch.dtype, width: int, rows: int, columns: int) -> float:
    """The seconds that both passes of one head take."""
    q, k = (torch.linspace(-1, 1, n * width, dtype=dtype, device="cpu").view(1, 1, n, width) for n in (rows, columns))
    kinds = torch.full((1, rows // TILE, columns // TILE), Kind.FULL, dtype=torch.uint8, device="cpu")
    queries, keys = (torch.arange(n, device="cpu") for n in (rows, columns))
    tiles = Tiles(queries, keys, range(0, rows + 1, TILE), range(0, columns + 1, TILE), kinds)
    scoring = Scoring(1 / width, expr.TRUE, expr.var("score", torch.float32))
    upstream = Upstream(q, q, q.new_full(q.shape[:3], 8.0, dtype=torch.float32), None)

    def both_passes() -> None:
        kernel.forward(q, k, k, tiles, scoring, Accumulator.attention(q, width))
        kernel.backward(
            q, k, k, upstream, tiles, scoring, Sums(Accumulator.gradients(q), Accumulator.gradients(k, k), {})
        )

    return _seconds(both_passes)


def products(width: int, rows: int, columns: int) -> float:
    """The same for the tiles' products alone."""
    q, k = (torch.ones(n, width, dtype=torch.float32, device="cpu") for n in _RECTANGLE)
    return PRODUCTS * _seconds(lambda: onednn_linear(q, k)) * rows * columns / (len(q) * len(k))


@functools.cache
def winner(dtype: torch.dtype, width: int) -> Kernel:
    if trial(aten, dtype, width, *_RECTANGLE) < LEAD * products(width, *_RECTANGLE):
        return aten
    return min((aten, onednn_tiles), key=lambda kernel: trial(kernel, dtype, width, _ROWS, _COLUMNS))
