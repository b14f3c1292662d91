"""Fuses a function of tensors with Inductor, at run time and out of Dynamo's sight.

Dynamo would specialise on sizes of 1 and on strides, and charge each variant to the user's recompile
limit. Here the caller names the axes, and one compile serves every size.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.compat.inductor import compile_for_any_size

#: A function of a hashable description and of named tensors.
Pointwise = Callable[..., Sequence[Tensor]]
#: Each tensor's name, dtype, and axes or rank.
Signature = tuple[tuple[str, torch.dtype, str | int], ...]

#: Typical sizes of the axes, which guide Inductor's loop order and threading. "_" is an axis of size 1.
_HINTS = {"b": 3, "h": 5, "r": 256, "c": 1024}
_OPTIONS = {
    "assert_indirect_indexing": False,  # loads clamp their indices
    "emulate_precision_casts": True,  # keeps the op `round`
    "realize_opcount_threshold": 12,  # above it, lowering the dropout hash takes exponential time
    "cpp.dynamic_threads": True,
    "cpp.threads": 64,  # with the above, only a hint to share out the rows too
}


def run_fused(
    function: Pointwise, description: Hashable, tensors: Mapping[str, Tensor], axes: Mapping[str, str]
) -> Sequence[Tensor]:
    """``function(description, tensors)``, on the CPU.

    A tensor named in `axes` is contiguous, with a letter for each axis. The others may have any layout.
    """
    signature = tuple((name, x.dtype, axes.get(name, x.dim())) for name, x in tensors.items())
    return _compile(function, description, signature)(*tensors.values(), *_numbers(signature, tensors.values()))


def _numbers(signature: Signature, tensors: Iterable[Tensor]) -> list[int]:
    """The value of each symbol. Inductor is sure to find a symbol only if it is an input of its own."""
    named: dict[str, int] = {}
    free: list[int] = []
    for (_, _, axes), x in zip(signature, tensors):
        if isinstance(axes, str):
            named.update(zip(axes, x.shape))
        else:
            free += (*x.shape, *x.stride())
    named.pop("_", None)
    return [*named.values(), *free]


@functools.cache
def _compile(function: Pointwise, description: Hashable, signature: Signature) -> Callable[..., Sequence[Tensor]]:
    def positional(*inputs: Tensor) -> Sequence[Tensor]:
        return function(description, {name: x for (name, _, _), x in zip(signature, inputs)})

    def examples(symbol: Callable[[int], Any]) -> list[Any]:
        sizes = {"_": 1} | {axis: symbol(hint) for axis, hint in _HINTS.items()}
        tensors = []
        for _, dtype, axes in signature:
            if isinstance(axes, str):
                tensors.append(torch.empty([sizes[axis] for axis in axes], dtype=dtype, device="cpu"))
            else:
                strides = [symbol(2 * 8**dim) for dim in reversed(range(axes))]
                tensors.append(torch.empty_strided([symbol(7) for _ in strides], strides, dtype=dtype, device="cpu"))
        return [*tensors, *_numbers(signature, tensors)]

    return compile_for_any_size(positional, examples, _OPTIONS)
