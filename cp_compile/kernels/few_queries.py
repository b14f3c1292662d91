"""Attention of a few queries over many keys, where reading the keys is the cost.

The heads that share keys become rows of one head, so that each key is read once. Each result has four dimensions.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cp_compile.kernels import aten, cuda_ops
from cp_compile.kernels.accumulator import statistics_dtype


def _as_rows(x: Tensor, k: Tensor) -> Tensor:
    return x.reshape(x.shape[0], k.shape[1], x.shape[1] // k.shape[1] * x.shape[2], x.shape[3])


def _as_heads(x: Tensor, q: Tensor) -> Tensor:
    return x.reshape(*q.shape[:3], x.shape[3])


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor] | None:
    """Out and lse from one of PyTorch's fused ops. None if none suits."""
    if k.shape[2] < aten.LANES or k.shape[3] != v.shape[3] or any(x.stride(3) != 1 for x in (q, k, v)):
        return None
    if q.is_cuda and mask is None and cuda_ops.supports(q):
        out, lse = cuda_ops.flash_forward(_as_rows(q, k), k, v, False, None, scale)
    elif q.is_cpu:
        bias = None if mask is None else torch.where(mask, q.new_zeros(()), -math.inf)
        bias = None if bias is None else _as_rows(bias.expand(*q.shape[:3], k.shape[2]), k)
        out, lse = aten.cpu_flash(_as_rows(q, k), k, v, attn_mask=bias, scale=scale)
    else:
        return None
    out, lse = _as_heads(out, q), _as_heads(lse[..., None], q)
    return out, lse if mask is None else lse.where(torch.atleast_1d(mask).any(-1, keepdim=True), -math.inf)


def by_products(
    q: Tensor, k: Tensor, v: Tensor, scale: float, score_function: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Out, the highest score, and the sum of the weights relative to it."""
    scores = _as_heads(_product(_as_rows(q, k), k.mT), q) * scale
    scores = score_function(scores).expand_as(scores)
    peak = scores.amax(-1, keepdim=True) if k.shape[2] else scores.new_full((*q.shape[:3], 1), -math.inf)
    weights = (scores - peak.nan_to_num(math.nan, math.inf, 0.0)).exp()
    total = weights.sum(-1, keepdim=True)
    return _as_heads(_product(_as_rows(weights, k), v), q) / total.clamp_min(1), peak, total


def _product(x: Tensor, cached: Tensor) -> Tensor:
    """In at least float32. A GPU reads half precision as it is."""
    dtype = statistics_dtype(cached.dtype)
    if not cached.is_cuda or cached.dtype == dtype:
        return x.to(dtype) @ cached.to(dtype)
    return torch.bmm(x.to(cached.dtype).flatten(0, 1), cached.flatten(0, 1), dtype).unflatten(0, x.shape[:2])
