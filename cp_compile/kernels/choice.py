"""Which kernel runs one query buffer over one key buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.kernels import aten, cpu_race, cuda_ops, matmul, with_triton
from cp_compile.kernels.interface import TILE, Kernel, Scoring, Tiles, Upstream


class KernelOptions(NamedTuple):
    """What a call leaves open."""

    kernel: str  # the setting
    sdpa_backends: tuple[str, ...]  # those that SDPA could use where the program called it, the preferred first
    may_race: bool  # whether no other rank must match the result bit for bit, so that timing may decide


def choose(
    kernel_options: KernelOptions,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    scoring: Scoring,
    upstream: Upstream | None,
) -> Kernel:
    """One of PyTorch's fused ops where it suits, then Triton on a GPU, then matmul tiles, which do all.

    A call with dropout gets the same kernel in both passes, as it must, since the fused ops are not given any.
    """
    name, needs_lse_grad = kernel_options.kernel, upstream is not None and upstream.grad_lse is not None
    if name != "triton" and not needs_lse_grad and aten.supports(q, v, scoring):
        if q.is_cpu and not aten.would_drop_a_nan(q, k, tiles):
            is_open = kernel_options.may_race and name == "auto" and _is_worth_a_race(q, tiles)
            return cpu_race.winner(q.dtype, q.shape[-1]) if is_open else aten
        if kernel := cuda_ops.choose(kernel_options.sdpa_backends, name == "aten", q, k, tiles, upstream is not None):
            return kernel
    if name == "triton" or (name == "auto" and q.is_cuda):
        flash = with_triton("flash")
        if flash.supports(q, v):
            return flash
        if name == "triton":
            raise ValueError(
                f'kernel="triton" cannot run {q.dtype} with head widths {q.shape[-1]} and {v.shape[-1]}. '
                'Use kernel="auto".'
            )
    return matmul


def _is_worth_a_race(q: Tensor, tiles: Tiles) -> bool:
    if tiles.work(q) * TILE**2 < matmul.FUSE_FROM or q.dtype == torch.float64:
        return False
    return torch.backends.mkldnn.is_available() and not torch.are_deterministic_algorithms_enabled()


def sdpa_backends() -> tuple[str, ...]:
    """The names of those that ``sdpa_kernel`` leaves enabled, in SDPA's order of preference."""
    return tuple(x.name for x in torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))
