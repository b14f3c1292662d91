"""Which kernel runs a step."""

import importlib

from torch import Tensor

from cp_compile.kernels import aten, matmul
from cp_compile.kernels.interface import Kernel, Scoring, Tiles


def choose(name: str, q: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, needs_lse_grad: bool) -> Kernel:
    """PyTorch's flash op where it can do the job, then Triton on a GPU, then matmul tiles, which do all.

    A step with dropout gets the same kernel in both passes, as it must, since the flash op has none.
    """
    if name != "triton" and not needs_lse_grad and aten.supports(q, v, tiles, scoring):
        return aten
    if name == "triton" or (name == "auto" and q.is_cuda):
        flash = importlib.import_module("cp_compile.kernels.flash")  # triton exists on Linux only
        if flash.supports(q, v):
            return flash
        if name == "triton":
            raise ValueError(
                f'kernel="triton" cannot run {q.dtype} with head widths {q.shape[-1]} and {v.shape[-1]}. '
                'Use kernel="auto".'
            )
    return matmul
