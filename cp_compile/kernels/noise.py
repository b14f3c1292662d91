"""Random numbers as a function of a seed and global indices, so that any rank can draw any part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def _mix(x: Any) -> Any:
    """A bijection of 32-bit values. Multipliers under 2**31 keep each product inside int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)


def draws(seed: Any, indices: Sequence[Any]) -> Any:
    """Integers under 2**24, from int64 tensors or from anything else with their operators."""
    state, key = seed & _LOW_32, (seed >> 32) & _LOW_32
    for index in indices:
        state = _mix(_mix(state) ^ _mix((index + key) & _LOW_32))
    return state >> 8


def uniform(seed: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Float32 in [0, 1) for each combination of the int64 `indices`, which broadcast."""
    return draws(seed, indices).to(torch.float32) * 2.0**-24
