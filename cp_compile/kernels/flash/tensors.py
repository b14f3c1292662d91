"""Tensors as the kernels address them: by pointer and strides, or through a tensor descriptor (TMA)."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cp_compile.kernels.flash.template import Strided
from cp_compile.kernels.interface import TILE

#: In bytes: what must divide a descriptor's address and strides, and what its strides must stay under.
_ALIGNMENT, _STRIDE_LIMIT = 16, 2**40


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: Any) -> tl.constexpr:
    """Always the same object, which Triton compares faster with that of an earlier launch."""
    return tl.constexpr(value)


def strided(x: Tensor) -> Strided:
    if not (geometry := _geometry(x.shape, x.stride())):
        return strided(x.clone(memory_format=torch.contiguous_format))
    return Strided(x, *geometry)


@functools.lru_cache(maxsize=256)
def _geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
    """The fields of a `Strided` after its pointer. There are none if the kernels need a contiguous copy."""
    width = shape[3]
    if (strides[3] != 1 and width > 1) or strides[2] * TILE >= 2**31:  # offsets in a tile have 32 bits
        return ()
    batch, head, row = (stride if size > 1 else 0 for size, stride in zip(shape[:3], strides))
    constants = math.gcd(16, batch, head, row), width, max(triton.next_power_of_2(width), 16)
    return batch, head, row, *map(constant, constants)


@functools.lru_cache(maxsize=256)
def _descriptor_strides(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> list[int] | None:
    """None if they are not aligned, or broadcast. A dimension of size 1 is never stepped along, so any will do."""
    legal = [stride if size > 1 else _ALIGNMENT for size, stride in zip(shape[:3], strides)]
    steps = [stride * item_bytes for stride in legal]
    return [*legal, 1] if all(step % _ALIGNMENT == 0 and 0 < step < _STRIDE_LIMIT for step in steps) else None


def can_describe(x: Strided) -> bool:
    tensor = x.pointer
    return tensor.data_ptr() % _ALIGNMENT == 0 and bool(_descriptor_strides(tensor.shape, x[1:4], tensor.itemsize))


def describe(x: Strided, rows: int) -> TensorDescriptor:
    """Loads `rows` rows of one head at a time, with zeros beyond the width.

    It is made on the host. One made in the kernel would need Triton's allocator, which is the user's to set.
    """
    tensor, block = x.pointer, [1, 1, rows, x.padded_width.value]
    strides = _descriptor_strides(tensor.shape, x[1:4], tensor.itemsize)
    return TensorDescriptor(tensor, list(tensor.shape), strides, block)
