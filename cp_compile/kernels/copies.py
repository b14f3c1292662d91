"""The copies around attention: into messages, out of them, and the sums and merges of partial results.

On a GPU each is one Triton kernel, whatever the number of tensors and peers. Elsewhere it is an op for each piece.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.kernels import with_triton
from cp_compile.kernels.wire import Payload, Piece

_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST = 256


def is_fused(x: Tensor) -> bool:
    return x.is_cuda


def _fits(x: Tensor) -> bool:
    has_vectors = x.ndim == 4 and 0 < x.shape[3] <= _WIDEST and x.stride(3) == 1
    return x.dtype in _FUSED_DTYPES and (has_vectors or x.ndim == 3)


def _kernels(tensors: Sequence[Tensor]) -> Any:
    """The Triton versions, if they take `tensors`."""
    fits = is_fused(tensors[0]) and all(map(_fits, tensors))
    return with_triton("fused_copies") if fits else None


def pack(tensors: Sequence[Tensor], payload: Payload) -> None:
    if not len(payload.packing.runs):
        return
    if fused := _kernels(tensors):
        fused.pack(tensors, payload)
        return
    for piece in payload.packing.pieces(payload.message):
        for slot, part in zip(piece.tensors, piece.within(tensors)):
            slot.copy_(part)


def unpack(tensors: Sequence[Tensor], payload: Payload) -> None:
    """Fill `tensors` from a payload that has each of their rows once."""
    if fused := _kernels(tensors):
        fused.combine(tensors, (), [payload], False)
        return
    for piece in payload.packing.pieces(payload.message):
        for slot, part in zip(piece.within(tensors), piece.tensors):
            slot.copy_(part)


def combine(targets: Sequence[Tensor], pieces: Sequence[Piece], payloads: Sequence[Payload], merges: bool) -> None:
    """Set `targets` to the sum of the pieces and payloads, computed in at least float32.

    With `merges`, the two tensors are attention's out and lse, each over other keys. The first piece may be `targets`
    themselves, and may be overwritten.
    """
    if fused := _kernels(targets):
        fused.combine(targets, pieces, payloads, merges)
        return
    terms = [*pieces, *(piece for message, packing in payloads for piece in packing.pieces(message))]
    dtype = torch.promote_types(targets[0].dtype, torch.float32)
    if pieces and pieces[0].tensors[0].shape == targets[0].shape:
        sums = [x.to(dtype) for x in terms.pop(0).tensors]
    else:
        sums = [x if x.dtype == dtype else torch.empty_like(x, dtype=dtype) for x in targets]
        sums[0].zero_()
        for x in sums[1:]:
            x.fill_(-math.inf if merges else 0)
    for term in terms:
        if merges:
            _merge(*term.within(sums), *term.tensors)
        else:
            for total, x in zip(term.within(sums), term.tensors):
                total += x
    for target, x in zip(targets, sums):
        if target is not x:
            target.copy_(x)


def _merge(*tensors: Tensor) -> None:
    out, lse, other_out, other_lse = tensors
    torch.logaddexp(lse, other_lse, out=lse)
    share = (other_lse - lse).exp_().nan_to_num_(0.0)  # -inf less -inf: no key so far
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1))
