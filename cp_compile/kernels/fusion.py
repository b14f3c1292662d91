"""Fuses a function of tensors with Inductor, at run time and out of Dynamo's sight.

Dynamo would specialise on sizes of 1 and on strides, and charge each variant to the user's recompile
limit. Here the caller names the axes, and one compile serves every size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from cp_compile.torch_internals import inductor_compile, real_tensors, size_symbols

#: A function of a hashable description and of named tensors.
Step = Callable[..., Sequence[Tensor]]
#: Each tensor's name, dtype, and axes or rank.
Signature = tuple[tuple[str, torch.dtype, str | int], ...]

#: Typical sizes of the axes, which guide Inductor's loop order and threading. "_" is an axis of size 1.
_HINTS = {"b": 3, "h": 5, "r": 256, "c": 1024}
_OPTIONS = {
    "size_asserts": False,
    "assert_indirect_indexing": False,  # loads clamp their indices
    "emulate_precision_casts": True,  # keeps the op `round`
    "realize_opcount_threshold": 12,  # above it, lowering the dropout hash takes exponential time
    "cpp.dynamic_threads": True,
    "cpp.threads": 64,  # with the above, only a hint to share out the rows too
}


def run_fused(
    step: Step, description: Hashable, tensors: Mapping[str, Tensor], axes: Mapping[str, str]
) -> Sequence[Tensor]:
    """``step(description, tensors)``, on the CPU.

    A tensor named in `axes` is contiguous, with a letter for each axis. The others may have any layout.
    """
    signature = tuple((name, x.dtype, axes.get(name, x.dim())) for name, x in tensors.items())
    return _compile(step, description, signature)(*tensors.values(), *_numbers(signature, tensors.values()))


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
def _compile(step: Step, description: Hashable, signature: Signature) -> Callable[..., Sequence[Tensor]]:
    def positional(*inputs: Tensor) -> Sequence[Tensor]:
        return step(description, {name: x for (name, _, _), x in zip(signature, inputs)})

    fake_mode, symbol = size_symbols()
    sizes = {"_": 1} | {axis: symbol(hint) for axis, hint in _HINTS.items()}

    def example(dtype: torch.dtype, axes: str | int) -> Tensor:
        if isinstance(axes, str):
            return torch.empty([sizes[axis] for axis in axes], dtype=dtype, device="cpu")
        strides = [symbol(2 * 8**dim) for dim in reversed(range(axes))]
        return torch.empty_strided([symbol(7) for _ in strides], strides, dtype=dtype, device="cpu")

    with real_tensors(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with fake_mode:
            tensors = [example(dtype, axes) for _, dtype, axes in signature]
        examples = [*tensors, *_numbers(signature, tensors)]
        graph = make_fx(positional, tracing_mode="symbolic")(*examples)
        return inductor_compile(graph, examples, _OPTIONS)
