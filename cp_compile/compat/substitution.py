"""Dynamo: having it trace one function in the place of another."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert, trace_rules
from torch._dynamo.variables import AutogradFunctionVariable, UserFunctionVariable

#: How each wrapper around a backend reaches the next: Dynamo's own, DDP's graph splitter, and ``torch.compile``'s.
_WRAPPED = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "__self__", "backend_compile_fn", "compiler_fn")


def whenever_traced(library: str, callback: Callable[[], None]) -> None:
    """Call back each time that Dynamo looks at a function of this top-level package, before it decides on it."""

    def again() -> None:
        trace_rules.add_module_init_func(library, again)
        callback()

    trace_rules.add_module_init_func(library, again)


@torch.compiler.assume_constant_result
def is_traced_for_us() -> bool:
    """Whether the frame that Dynamo is tracing goes to a backend of this package."""
    translator: Any = getattr(symbolic_convert.tls, "current_tx", None)
    backend = translator and translator.output.compiler_fn
    while inner := next((getattr(backend, name) for name in _WRAPPED if hasattr(backend, name)), None):
        backend = inner
    return str(getattr(backend, "__module__", "")).startswith("cp_compile.")


def trace_in_place_of_apply(find: Callable[[type], Any]) -> None:
    """Like ``substitute_in_graph``, for the ``apply`` of each autograd function for which `find` gives a function.

    That may return NotImplemented.
    """
    original = AutogradFunctionVariable.call_apply

    @functools.wraps(original)
    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function := find(self.fn_cls):
            result = UserFunctionVariable(function).call_function(tx, args, kwargs)
            if not (result.is_python_constant() and result.as_python_constant() is NotImplemented):
                return result
        return original(self, tx, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign]
