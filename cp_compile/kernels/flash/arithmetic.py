"""Triton functions for the arithmetic that Triton lacks, or defines otherwise than torch.

Triton's interpreter has no libdevice, truncates to bfloat16 and cannot multiply bfloat16 matrices.
The branches on `INTERPRETED` make up for that.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` as the nearest value of the float type `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """``a @ b + total`` in float32, from factors of b's type. `total` may be None."""
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype)
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=precision)


@triton.jit
def _truncated(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """The remainder of a division that rounds toward zero, and whether that rounded up."""
    rest = a % b if INTERPRETED or a.dtype.is_int() else libdevice.fmod(a, b)
    return rest, (rest != 0) & ((rest < 0) ^ (b < 0))


@triton.jit
def mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest, rounded_up = _truncated(a, b)
    return tl.where(rounded_up, rest + b, rest)


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest, rounded_up = _truncated(a, b)
    quotient = a // b if a.dtype.is_int() else tl.where(b == 0, a / b, tl.floor((a - rest) / b + 0.5))
    return quotient - rounded_up.to(a.dtype)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    if a.dtype.is_int():
        # A negative exponent leaves 0, except of 1 and -1.
        result = ((b >= 0) | (tl.abs(a) == 1)).to(a.dtype)
        for _ in range(63):
            result = tl.where((b & 1) == 1, result * a, result)
            a, b = a * a, b >> 1
    elif INTERPRETED:
        size = tl.exp2(b.to(tl.float64) * tl.log2(tl.abs(a).to(tl.float64))).to(a.dtype)
        size = tl.where((b == 0) | (tl.abs(a) == 1), 1, size)
        result = tl.where((a < 0) & (tl.abs(b % 2) == 1), -size, size)
        result = tl.where((a < 0) & (a > float("-inf")) & (tl.floor(b) != b), float("nan"), result)
    else:
        result = libdevice.pow(a, b)
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(x.dtype) if INTERPRETED else libdevice.tanh(x)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """An index that counts from the end if negative, clamped to an axis of `size`."""
    return tl.minimum(tl.maximum(tl.where(index < 0, index + size, index), 0), size - 1)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def draw(seed: tl.tensor, indices: tl.tuple) -> tl.tensor:
    """`cp_compile.noise.uniform` of the first four indices, times 2**24."""
    state, key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for axis in tl.static_range(4):
        state = _mix(_mix(state) ^ _mix(indices[axis].to(tl.uint32) + key))
    return (state >> 8).to(tl.int32)
