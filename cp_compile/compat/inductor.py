"""Inductor: its entry points, options and lowerings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._inductor import config as inductor_config
from torch._inductor.codecache import write_atomic
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from cp_compile.compat.tensors import OpOverload, real_tensors

__all__ = ["CustomGraphPass", "cache_dir", "compile_fx", "inductor_config", "select_decomp_table", "write_atomic"]


def is_caching() -> bool:
    return inductor_config.fx_graph_cache and not inductor_config.force_disable_caches


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """`mode` and Inductor's own options, checked and merged as the default backend does."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def lower_pointwise(op: OpOverload, function: Callable[..., Any], dtype: torch.dtype) -> None:
    """Have Inductor generate `op` inline, as `function` of its scalar ops and of one entry of each operand."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import ops

    pointwise = lowering.make_pointwise(functools.partial(function, ops), override_return_dtype=dtype)
    lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)(pointwise)


def compile_for_any_size(
    function: Callable[..., Any], examples: Callable[[Callable[[int], Any]], list[Any]], options: dict[str, Any]
) -> Any:
    """Compiles a function of tensors and sizes without Dynamo. Nothing checks the guards that this assumes.

    `examples` makes the arguments. It is given a function from a hint to a new size, which may also be 1.
    """
    env = ShapeEnv(specialize_zero_one=False, duck_shape=False)

    def symbol(hint: int) -> Any:
        source = ConstantSource(f"size{len(env.var_to_range)}")
        return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)

    with real_tensors(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with FakeTensorMode(shape_env=env):
            inputs = examples(symbol)
        graph = make_fx(function, tracing_mode="symbolic")(*inputs)
        with torch._functorch.config.patch(enable_autograd_cache=False):  # torch 2.11 cannot pickle the key
            return torch._inductor.compile(graph, inputs, {"size_asserts": False} | options)


def round_trip(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` rounded to the narrower `dtype`, in a way that Inductor keeps under ``emulate_precision_casts``."""
    narrow = x.to(dtype)
    if torch.__version__ < "2.16" and dtype.itemsize == 2:  # older ones drop a plain pair of casts
        narrow = narrow.view(torch.int16).bitwise_not().bitwise_not().view(dtype)
    return narrow.to(x.dtype)
