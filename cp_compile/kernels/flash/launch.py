"""Builds the kernels' arguments and launches them, without waiting for the device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from cp_compile.kernels.flash import shapes, template
from cp_compile.kernels.flash.arithmetic import INTERPRETED
from cp_compile.kernels.flash.codegen import inline
from cp_compile.kernels.flash.runs import runs_of
from cp_compile.kernels.flash.template import Call, Runs, Strided
from cp_compile.kernels.interface import ALL, TILE, Gradients, Output, Scoring, Tiles, Upstream

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST = 256


def supports(q: Tensor, v: Tensor) -> bool:
    """Whether the kernels take these inputs. On the CPU they also need Triton's interpreter."""
    if q.is_cuda and (torch.version.hip or torch.cuda.get_device_capability(q.device) < (8, 0)):
        return False
    return q.dtype in _DTYPES and all(1 <= x.shape[-1] <= _WIDEST for x in (q, v))


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring) -> Iterator[Output]:
    call = _call(q, k, v, tiles, scoring, {})
    if _has_work(q, k, tiles):
        out, lse = _empty_like(q, v.shape[-1]), q.new_empty(q.shape[:3], dtype=torch.float32)
        _launch(template.forward_kernel, q, call, runs_of(tiles, by_keys=False), _strided(out), lse)
        yield Output(ALL, ALL, out, lse)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    upstream: Upstream,
    tiles: Tiles,
    scoring: Scoring,
    operand_grads: Mapping[int, Tensor],
) -> Iterator[Gradients]:
    call = _call(q, k, v, tiles, scoring, operand_grads)
    if _has_work(q, k, tiles):
        lse, grad_out = upstream.lse.contiguous(), _strided(upstream.grad_out.to(q.dtype))
        grad_lse = None if upstream.grad_lse is None else upstream.grad_lse.contiguous()
        call = call._replace(grad_out=grad_out, shifts=torch.empty_like(lse), deltas=torch.empty_like(lse))
        dq, dk, dv = (_empty_like(x, x.shape[-1]) for x in (q, k, v))
        by_queries, by_keys = runs_of(tiles, by_keys=False), runs_of(tiles, by_keys=True)
        _launch(template.dq_kernel, q, call, by_queries, _strided(upstream.out), lse, grad_lse, _strided(dq))
        _launch(template.dkdv_kernel, k, call, by_keys, _strided(dk), _strided(dv))
        yield Gradients(ALL, ALL, ALL, dq, dk, dv)


def _has_work(q: Tensor, k: Tensor, tiles: Tiles) -> bool:
    return bool(q.numel() and k.numel() and len(runs_of(tiles, by_keys=False).bounds))


def _capability(device: torch.device) -> tuple[int, int] | None:
    """The card's compute capability, or None under the interpreter."""
    if INTERPRETED:
        return None
    if device.type != "cuda":
        raise ValueError(
            f"The Triton kernel needs CUDA tensors, but these are on {device}. "
            'Use kernel="aten", or set TRITON_INTERPRET=1 before Python starts to run it in the interpreter.'
        )
    return torch.cuda.get_device_capability(device)


def _call(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, operand_grads: Mapping[int, Tensor]) -> Call:
    if not supports(q, v):
        raise ValueError(
            f"The Triton kernel takes float16, bfloat16 or float32 heads up to {_WIDEST} wide, on sm_80 or "
            f'later. These are {q.dtype}, {q.shape[-1]} and {v.shape[-1]} wide. Use kernel="aten".'
        )
    if scoring.dropout and scoring.seed is None:
        raise ValueError("Dropout needs a seed.")
    tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    seed = scoring.seed if scoring.dropout else None
    return Call(
        q=_strided(q),
        k=_strided(k),
        v=_strided(v),
        q_positions=tiles.q_positions.contiguous(),
        kv_positions=tiles.kv_positions.contiguous(),
        queries=q.shape[2],
        heads=q.shape[1],
        group=tl.constexpr(q.shape[1] // max(k.shape[1], 1)),
        first_head=scoring.first_head,
        scale=float(scoring.scale),
        precision=tl.constexpr("tf32" if tf32 else "ieee"),
        unit=template.LOG2_E if scoring.score.op == "var" else tl.constexpr(1.0),
        seed=None if seed is None else seed.to(q.device, non_blocking=True),
        least_kept=math.ceil(float(np.float32(scoring.dropout)) * 2**24),
        kept_scale=1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0,
        grad_out=None,
        shifts=None,
        deltas=None,
        **inline(scoring, operand_grads)._asdict(),
    )


def _strided(x: Tensor) -> Strided:
    width = x.shape[-1]
    if (x.stride(3) != 1 and width > 1) or x.stride(2) * TILE >= 2**31:  # offsets in a tile have 32 bits
        x = x.clone(memory_format=torch.contiguous_format)
    batch, head, row = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride()))
    constants = math.gcd(16, batch, head, row), width, max(triton.next_power_of_2(width), 16)
    return Strided(x, batch, head, row, *map(tl.constexpr, constants))


def _empty_like(x: Tensor, width: int) -> Tensor:
    """Keeps the order of x's heads and rows in memory, which spares the caller a copy."""
    batch, heads, rows, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(batch, rows, heads, width).transpose(1, 2)
    return x.new_empty(batch, heads, rows, width)


def _launch(kernel: Any, outer: Tensor, call: Call, runs: Runs, *args: Any) -> None:
    """Run a program for each few rows of `outer`, with the first shape that the card has room for."""
    width = max(call.q.width.value, call.v.width.value)
    choices = shapes.choose(kernel.__name__, _capability(outer.device), outer.dtype, width)
    blocks = len(runs.blocks)
    # The interpreter computes with numpy, which would warn of every infinity.
    with torch.cuda.device_of(outer), np.errstate(all="ignore"):
        for shape in choices:
            grid = (outer.shape[0] * outer.shape[1] * blocks * (TILE // shape.outer),)
            options = {"num_warps": shape.warps, "num_stages": shape.stages, "enable_fp_fusion": True}
            try:
                kernel[grid](call, runs, blocks, *args, shape.outer, shape.inner, **options)
                return
            except triton.OutOfResources:
                if shape is choices[-1]:
                    raise
