"""Every private torch name that the package uses, and every difference between torch versions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = ["inductor_compile", "real_tensors", "round_trip", "size_symbols"]


def size_symbols() -> tuple[Any, Callable[[int], Any]]:
    """A fake-tensor mode, and a function from a hint to a new size in it, which may also be 1."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env = ShapeEnv(specialize_zero_one=False, duck_shape=False)

    def symbol(hint: int) -> Any:
        source = ConstantSource(f"size{len(env.var_to_range)}")
        return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)

    return FakeTensorMode(shape_env=env), symbol


def inductor_compile(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compiles an ATen graph without Dynamo. Nothing checks the guards that this assumes."""
    from torch._functorch import config
    from torch._inductor import compile

    with config.patch(enable_autograd_cache=False):  # torch 2.11 warns that it cannot pickle the key
        return compile(graph, list(inputs), options)


def round_trip(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` rounded to the narrower `dtype`, in a way that Inductor keeps under ``emulate_precision_casts``."""
    narrow = x.to(dtype)
    if torch.__version__ < "2.16" and dtype.itemsize == 2:  # older ones drop a plain pair of casts
        narrow = narrow.view(torch.int16).bitwise_not().bitwise_not().view(dtype)
    return narrow.to(x.dtype)
