"""``@context_parallel``: settings for one region of a model."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from cp_compile import options
from cp_compile.compat.dynamo import is_dynamo_watching
from cp_compile.ir import regions


def context_parallel(target: Any = None, /, **settings: Any) -> Any:
    """Decorates a module's class, a module or a function.

    Called on its own, the region is compiled with ``backend="cp"``. Called from a compiled model, it
    stays in that model's graph, and `settings` override the model's for the attention within it.
    """
    parsed = options.parse(settings)

    def decorate(target: Any) -> Any:
        if isinstance(target, torch.nn.Module):
            # A bound method, because deepcopy binds it again to the copy.
            forward: Any = target.forward
            is_method = getattr(forward, "__self__", None) is target
            region = _region(forward.__func__ if is_method else forward, parsed)
            target.forward = types.MethodType(region, target) if is_method else region
        elif isinstance(target, type) and issubclass(target, torch.nn.Module):
            target.forward = _region(target.forward, parsed)
        elif callable(target) and not isinstance(target, type):
            return _region(target, parsed)
        else:
            raise TypeError(f"context_parallel decorates an nn.Module, its class or a function, not {target!r}.")
        return target

    return decorate if target is None else decorate(target)


def _region(function: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    annotation = regions.annotation(settings)
    compiled = functools.cache(lambda: torch.compile(function, backend="cp"))

    @functools.partial(torch.compiler.disable, recursive=False)
    def outside_a_graph(*args: Any, **kwargs: Any) -> Any:
        # After a graph break in the region, the model's own compile is still watching, with its options.
        run = function if is_dynamo_watching() else compiled()
        outer = regions.enclosing.set({**regions.enclosing.get(), **settings})
        try:
            return run(*args, **kwargs)
        finally:
            regions.enclosing.reset(outer)

    def region(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return outside_a_graph(*args, **kwargs)
        with fx_traceback.annotate(annotation):
            return function(*args, **kwargs)

    # Dynamo's cache, and so its recompile limit, goes by code object.
    region.__code__ = region.__code__.replace(co_name=getattr(function, "__name__", "region"))
    return functools.wraps(function)(region)
