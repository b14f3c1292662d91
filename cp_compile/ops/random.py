"""Uniform random numbers as an op of a seed and a global index, with a lowering that Inductor can fuse.

Inductor's own generators take 32 bits of the index, and on CUDA ``rand`` also depends on the block size.
"""

from __future__ import annotations

from functools import partialmethod
from typing import Any

import torch

from cp_compile.compat.inductor import lower_pointwise
from cp_compile.kernels import noise
from cp_compile.ops.library import define


class _Integer:
    """An int64 within an Inductor kernel, with the operators that `noise` uses."""

    def __init__(self, ops: Any, value: Any) -> None:
        self.ops, self.value = ops, value

    def _apply(self, name: str, other: _Integer | int) -> _Integer:
        operand = other.value if isinstance(other, _Integer) else self.ops.constant(other, torch.int64)
        return _Integer(self.ops, getattr(self.ops, name)(self.value, operand))

    __add__ = partialmethod(_apply, "add")
    __mul__ = partialmethod(_apply, "mul")
    __and__ = partialmethod(_apply, "bitwise_and")
    __xor__ = partialmethod(_apply, "bitwise_xor")
    __rshift__ = partialmethod(_apply, "bitwise_right_shift")


def _uniform(ops: Any, *values: Any) -> Any:
    seed, index = (_Integer(ops, x) for x in values)
    draw = ops.to_dtype(noise.draws(seed, [index >> 32, index]).value, torch.int32)
    return ops.to_dtype(draw, torch.float32) * ops.constant(2.0**-24, torch.float32)


#: Float32 in [0, 1) for each index.
uniform = define(
    "uniform(Tensor seed, Tensor index) -> Tensor",
    lambda seed, index: noise.uniform(seed, [index >> 32, index]).contiguous(),
    lambda seed, index: index.new_empty(index.shape, dtype=torch.float32),
)
lower_pointwise(uniform, _uniform, torch.float32)
