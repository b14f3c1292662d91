"""The tile shape of each kernel on each card."""

from typing import NamedTuple

import torch

from cp_compile.kernels.interface import TILE


class Shape(NamedTuple):
    outer: int  # rows that a program keeps
    inner: int  # rows that it takes at a step
    warps: int
    stages: int


_Table = dict[int, tuple[tuple[int, int, int, int], ...]]
_KERNELS = ("forward_kernel", "dq_kernel", "dkdv_kernel")

# By the largest head width served: the shapes of the three kernels.
_SM_80: _Table = {
    64: ((128, 64, 4, 3), (128, 32, 4, 3), (128, 32, 8, 3)),
    128: ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3)),
    256: ((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
}
_SM_86: _Table = {
    64: _SM_80[64],
    128: ((128, 32, 8, 3), (128, 32, 8, 2), (128, 16, 8, 2)),
    256: ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
}
_SM_90: _Table = {
    64: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    256: ((128, 32, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2)),
}
_SM_100: _Table = {
    64: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 8, 3)),
    256: ((64, 32, 8, 3), (64, 32, 8, 2), (64, 16, 8, 2)),
}
_FLOAT32: _Table = {
    64: ((64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
    128: ((32, 32, 8, 2), (32, 16, 8, 2), (32, 16, 8, 2)),
    256: ((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
}
#: Cards that are not listed get the shapes for the least shared memory, 99 KiB.
_HALF = {(8, 0): _SM_80, (9, 0): _SM_90, (10, 0): _SM_100, (10, 3): _SM_100}


def choose(kernel: str, capability: tuple[int, int] | None, dtype: torch.dtype, width: int) -> list[Shape]:
    """Shapes to try in turn. The first fits unless the mask or score function takes shared memory too.

    The interpreter, which has no `capability`, is fastest with the fewest steps.
    """
    if capability is None:
        return [Shape(TILE, TILE, 4, 1)]
    table = _FLOAT32 if dtype == torch.float32 else _HALF.get(capability, _SM_86)
    best = Shape(*next(row for widest, row in table.items() if width <= widest)[_KERNELS.index(kernel)])
    shorter = best._replace(inner=max(best.inner // 2, 16), stages=min(best.stages, 2))
    return [best, shorter, shorter._replace(stages=1), Shape(16, 16, 4, 1)]
