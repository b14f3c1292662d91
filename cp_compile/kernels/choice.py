"""Which kernel runs a step."""

import importlib

import torch
from torch import Tensor

from cp_compile.kernels import aten, cpu_race, matmul
from cp_compile.kernels.interface import TILE, Kernel, Scoring, Tiles


def _is_worth_a_race(q: Tensor, tiles: Tiles) -> bool:
    if not q.is_cpu or q.dtype == torch.float64 or not torch.backends.mkldnn.is_available():
        return False
    return tiles.work(q) * TILE**2 >= matmul.FUSE_FROM and not torch.are_deterministic_algorithms_enabled()


def choose(
    name: str, q: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, needs_lse_grad: bool, may_race: bool
) -> Kernel:
    """PyTorch's flash op where it can do the job, then Triton on a GPU, then matmul tiles, which do all.

    A step with dropout gets the same kernel in both passes, as it must, since the flash op has none.
    `may_race` allows a choice by this rank's own timing, for results that no other rank must match bit for bit.
    """
    if name != "triton" and not needs_lse_grad and aten.supports(q, v, tiles, scoring):
        is_open = may_race and name == "auto" and _is_worth_a_race(q, tiles)
        return cpu_race.winner(q.dtype, q.shape[-1]) if is_open else aten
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
