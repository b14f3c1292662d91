"""Builds the kernels' arguments and launches them, without waiting for the device except to tune."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.flash import shapes, template, tuning
from cp_compile.kernels.flash.arithmetic import INTERPRETED
from cp_compile.kernels.flash.codegen import inline
from cp_compile.kernels.flash.runs import runs_of
from cp_compile.kernels.flash.shapes import Shape
from cp_compile.kernels.flash.template import Call
from cp_compile.kernels.flash.tensors import can_describe, constant, describe, strided
from cp_compile.kernels.interface import TILE, Scoring, Sums, Tiles, Upstream

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST = 256


def supports(q: Tensor, v: Tensor) -> bool:
    """Whether the kernels take these inputs. On the CPU they also need Triton's interpreter."""
    if q.is_cuda and (torch.version.hip or torch.cuda.get_device_capability(q.device) < (8, 0)):
        return False
    return q.dtype in _DTYPES and all(1 <= x.shape[-1] <= _WIDEST for x in (q, v))


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, result: Accumulator) -> None:
    call = _call(q, k, v, tiles, scoring, {})
    if tiles.work(q):
        (out, lse), resumes = result.in_place()
        _launch(template.forward_kernel, call, tiles, [out, lse] * resumes, strided(out), lse, int(resumes))


def backward(q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, tiles: Tiles, scoring: Scoring, sums: Sums) -> None:
    call = _call(q, k, v, tiles, scoring, sums.operands)
    if tiles.work(q):
        lse, grad_out = upstream.lse.contiguous(), strided(upstream.grad_out.to(q.dtype))
        grad_lse = None if upstream.grad_lse is None else upstream.grad_lse.contiguous()
        call = call._replace(grad_out=grad_out, shifts=torch.empty_like(lse), deltas=torch.empty_like(lse))
        (dq,), resumes = sums.dq.in_place()
        arguments = strided(upstream.out), lse, grad_lse, strided(dq), int(resumes)
        _launch(template.dq_kernel, call, tiles, [*sums.operands.values(), *[dq] * resumes], *arguments)
        (dk, dv), resumes = sums.dkv.in_place()
        _launch(template.dkdv_kernel, call, tiles, [dk, dv] * resumes, strided(dk), strided(dv), int(resumes))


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
        q=strided(q),
        k=strided(k),
        v=strided(v),
        q_positions=tiles.q_positions.contiguous(),
        kv_positions=tiles.kv_positions.contiguous(),
        queries=q.shape[2],
        heads=q.shape[1],
        group=constant(q.shape[1] // max(k.shape[1], 1)),
        first_head=scoring.first_head,
        scale=float(scoring.scale),
        precision=constant("tf32" if tf32 else "ieee"),
        unit=template.LOG2_E if scoring.score.op == "var" else constant(1.0),
        seed=None if seed is None else seed.to(q.device, non_blocking=True),
        least_kept=math.ceil(float(np.float32(scoring.dropout)) * 2**24),
        kept_scale=1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0,
        grad_out=None,
        shifts=None,
        deltas=None,
        **inline(scoring, operand_grads)._asdict(),
    )


def _launch(kernel: Any, call: Call, tiles: Tiles, accumulated: Collection[Tensor], *args: Any) -> None:
    """Run a program for each few outer rows. The kernel adds to `accumulated`, and overwrites its other outputs."""
    q, by_keys = call.q.pointer, kernel is template.dkdv_kernel
    outer, loaded = call.k.pointer if by_keys else q, [x for x in (call.q, call.k, call.v, call.grad_out) if x]
    runs, capability = runs_of(tiles, by_keys), _capability(q.device)
    blocks, widths = len(runs.blocks), (call.q.width.value, call.v.width.value)
    described = shapes.suit_descriptors(capability, q.dtype) and all(map(can_describe, loaded))

    def run(shape: Shape) -> None:
        grid = (outer.shape[0] * outer.shape[1] * blocks * (TILE // shape.outer),)
        queries, keys = (shape.inner, shape.outer) if by_keys else (shape.outer, shape.inner)
        rows = queries, keys, keys, queries
        descriptors = [describe(x, count) if described else None for x, count in zip(loaded, rows)]
        options = {"num_warps": shape.warps, "num_stages": shape.stages, "enable_fp_fusion": True}
        kernel[grid](call, runs, blocks, *descriptors, *args, shape.outer, shape.inner, **options)

    candidates = shapes.candidates(kernel.__name__, capability, q.dtype, max(widths))
    # The interpreter computes with numpy, which would warn of every infinity.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(q):
        best = candidates[0]
        if len(candidates) > 1 and tuning.is_wanted(tiles.work(q)):
            inlined = call.mask, call.score, call.add_operand_grads, call.seed is None
            signature = kernel.__name__, q.device, q.dtype, widths, call.group.value, described, inlined
            best = tuning.fastest(signature, candidates, run, accumulated)
        tuning.run_first_that_fits([best, *shapes.smaller(best)], run)
