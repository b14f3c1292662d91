"""The tile shapes that each kernel may take on each card."""

import functools
from typing import NamedTuple

import torch

from cp_compile.kernels.interface import TILE


class Shape(NamedTuple):
    outer: int  # rows that a program keeps
    inner: int  # rows that it takes at a step
    warps: int
    stages: int


_Table = dict[int, tuple[list[tuple[int, int, int, int]], ...]]
_KERNELS = ("forward_kernel", "dq_kernel", "dkdv_kernel")

# By the largest head width served: the candidates of each of the three kernels.
_SM_80: _Table = {
    64: ([(128, 64, 4, 3)], [(128, 32, 4, 3)], [(128, 32, 8, 3)]),
    128: ([(128, 64, 8, 3)], [(128, 32, 8, 3)], [(128, 16, 8, 3)]),
    256: ([(128, 32, 8, 2)], [(64, 32, 8, 2)], [(32, 32, 8, 2)]),
}
_SM_86: _Table = {
    64: _SM_80[64],
    128: ([(128, 32, 8, 3)], [(128, 32, 8, 2)], [(128, 16, 8, 2)]),
    256: ([(64, 32, 4, 2)], [(32, 32, 4, 2)], [(32, 32, 8, 2)]),
}
# Up to width 128, each of these compiles to wgmma and TMA with no spills, under window and document masks.
_SM_90: _Table = {
    64: (
        [(64, 64, 4, 3), (64, 128, 4, 3), (128, 128, 8, 3)],
        [(64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2)],
        [(64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)],
    ),
    128: (
        [(128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 2)],
        [(128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
        [(128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 4, 2)],
    ),
    256: ([(128, 32, 8, 3)], [(128, 32, 8, 2)], [(64, 32, 8, 2)]),
}
_SM_100: _Table = {
    64: ([(128, 64, 8, 3)], [(128, 64, 8, 3)], [(128, 64, 8, 3)]),
    128: ([(128, 64, 8, 3)], [(128, 64, 8, 3)], [(64, 32, 8, 3)]),
    256: ([(64, 32, 8, 3)], [(64, 32, 8, 2)], [(64, 16, 8, 2)]),
}
_FLOAT32: _Table = {
    64: ([(64, 32, 8, 2)], [(32, 32, 4, 2)], [(32, 32, 8, 2)]),
    128: ([(32, 32, 8, 2)], [(32, 16, 8, 2)], [(32, 16, 8, 2)]),
    256: ([(32, 16, 8, 2)], [(16, 16, 8, 1)], [(16, 16, 8, 1)]),
}
#: Cards that are not listed get the shapes for the least shared memory, 99 KiB.
_HALF = {(8, 0): _SM_80, (9, 0): _SM_90, (10, 0): _SM_100, (10, 3): _SM_100}


@functools.cache
def candidates(kernel: str, capability: tuple[int, int] | None, dtype: torch.dtype, width: int) -> list[Shape]:
    """The shapes worth timing. The first serves where nothing is timed.

    The interpreter, which has no `capability`, is fastest with the fewest steps.
    """
    if capability is None:
        return [Shape(TILE, TILE, 4, 1)]
    table = _FLOAT32 if dtype == torch.float32 else _HALF.get(capability, _SM_86)
    row = next(row for widest, row in table.items() if width <= widest)
    return [Shape(*shape) for shape in row[_KERNELS.index(kernel)]]


def suit_descriptors(capability: tuple[int, int] | None, dtype: torch.dtype) -> bool:
    """Whether to load through tensor descriptors, as the interpreter does too.

    In float32 and on sm_120 the products take their factors from registers, and descriptors make these shapes spill.
    """
    return capability is None or (capability[0] in (9, 10) and dtype != torch.float32)


@functools.cache
def smaller(shape: Shape) -> list[Shape]:
    """What to try in turn if `shape` does not fit, because the mask or score function takes shared memory too."""
    shorter = shape._replace(inner=max(shape.inner // 2, 16), stages=min(shape.stages, 2))
    return [shorter, shorter._replace(stages=1), Shape(16, 16, 4, 1)]
