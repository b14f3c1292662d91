"""Code that Inductor generates inline for our ops."""

from typing import Any

import torch

from cp_compile.torch_internals import OpOverload

_LOW_32 = 2**32 - 1


def lower_to_random(op: OpOverload) -> None:
    """Have Inductor generate ``op(seed, index)`` with the arithmetic of `noise.uniform`, so that it fuses.

    Its own generators take 32 bits of the index, and on CUDA ``rand`` also depends on the block size.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import ops

    def integer(number: int) -> Any:
        return ops.constant(number, torch.int64)

    def low(x: Any) -> Any:
        return x & integer(_LOW_32)

    def shifted(x: Any, bits: int) -> Any:
        return ops.bitwise_right_shift(x, integer(bits))

    def mix(x: Any) -> Any:
        x = low((x ^ shifted(x, 16)) * integer(0x21F0AAAD))
        x = low((x ^ shifted(x, 15)) * integer(0x735A2D97))
        return x ^ shifted(x, 15)

    def draw(seed: Any, index: Any) -> Any:
        state, key = low(seed), low(shifted(seed, 32))
        for half in (shifted(index, 32), index):
            state = mix(mix(state) ^ mix(low(half + key)))
        top_bits = ops.to_dtype(shifted(state, 8), torch.int32)
        return ops.to_dtype(top_bits, torch.float32) * ops.constant(2.0**-24, torch.float32)

    pointwise = lowering.make_pointwise(draw, override_return_dtype=torch.float32)
    lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)(pointwise)
