"""Tensors as the kernels address them: by pointer and strides, or through a tensor descriptor (TMA)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cp_compile.kernels.flash.template import Strided
from cp_compile.kernels.interface import TILE

#: In bytes: what must divide a descriptor's address and strides, and what its strides must stay under.
_ALIGNMENT, _STRIDE_LIMIT = 16, 2**40


def strided(x: Tensor) -> Strided:
    width = x.shape[-1]
    if (x.stride(3) != 1 and width > 1) or x.stride(2) * TILE >= 2**31:  # offsets in a tile have 32 bits
        x = x.clone(memory_format=torch.contiguous_format)
    batch, head, row = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride()))
    constants = math.gcd(16, batch, head, row), width, max(triton.next_power_of_2(width), 16)
    return Strided(x, batch, head, row, *map(tl.constexpr, constants))


def _descriptor_strides(x: Strided) -> list[int]:
    """A dimension of size 1 is never stepped along, so it gets a stride that is always legal."""
    sizes = x.pointer.shape
    return [stride if size > 1 else x.padded_width.value for size, stride in zip(sizes, (x.batch, x.head, x.row))]


def can_describe(x: Strided) -> bool:
    """Whether `x` is aligned, and not broadcast."""
    steps = [stride * x.pointer.element_size() for stride in _descriptor_strides(x)]
    aligned = all(number % _ALIGNMENT == 0 for number in (x.pointer.data_ptr(), *steps))
    return aligned and all(0 < step < _STRIDE_LIMIT for step in steps)


def describe(x: Strided, rows: int) -> TensorDescriptor:
    """Loads `rows` rows of one head at a time, with zeros beyond the width.

    It is made on the host. One made in the kernel would need Triton's allocator, which is the user's to set.
    """
    block = [1, 1, rows, x.padded_width.value]
    return TensorDescriptor(x.pointer, list(x.pointer.shape), [*_descriptor_strides(x), 1], block)
