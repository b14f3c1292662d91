"""``register_rule``: keeps a user's own op or function sharded, by an equation that describes its dimensions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cp_compile.comm.state import process_state
from cp_compile.integrations.libraries.probing import Description, call_as_op
from cp_compile.integrations.libraries.substitution import Function, signature_of, substitute
from cp_compile.passes.sharding.rules.custom import register_op

Halo = Mapping[str, tuple[int, int]]


class _Descriptions(dict[str, Description]):
    """A graph refers to each by its name."""


def register_rule(kernel: Any, equation: str, halo: Halo | Callable[..., Halo] | None = None) -> None:
    """Say along which dimensions a kernel can run shard by shard.

    `kernel` is a custom op or its name, a Python function such as a Triton kernel's wrapper, or an
    ``autograd.Function``. `equation` names the dimensions of each tensor argument and result, as in
    ``"... _, _ -> ... _"``. Dimensions with one name are sharded together. ``_`` must stay whole, and ``...`` stands
    for any number of dimensions. A result that lacks a name is taken to be a sum over it. A custom op's backward op
    needs its own rule.

    For a function, `halo` says how many entries before and after its own each output reads, as in ``{"s": (3, 0)}``.
    It may be a function of the kernel's arguments.
    """
    if getattr(kernel, "__name__", "") == "apply":
        kernel = getattr(kernel, "__self__", kernel)
    is_function = inspect.isfunction(kernel) or (
        isinstance(kernel, type) and issubclass(kernel, torch.autograd.Function)
    )
    name = None if is_function else _op_name(kernel)
    if not (is_function or name) or not isinstance(equation, str) or equation.count("->") != 1:
        raise ValueError(
            "register_rule takes a custom op, a Python function or an autograd.Function, and an equation such as "
            f"'b s _, _ -> b s _', not {kernel!r} and {equation!r}. "
            "For a Triton kernel, pass the function that launches it."
        )
    if name and halo:
        raise ValueError(f"cp_compile: to state a halo for {name}, register a Python function that calls it.")
    if name:
        register_op(name, equation)
    else:
        substitute(kernel, by_rule(kernel, equation, halo))


def _op_name(op: Any) -> str | None:
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    name = name or (op.name() if hasattr(op, "overloadpacket") else None)
    return name if name and "::" in name else None


def by_rule(kernel: Any, equation: str, halo: Halo | Callable[..., Halo] | None = None) -> Function:
    """A function that puts a call of `kernel` in the graph as one op, which `equation` shards."""
    known, name = process_state.part(_Descriptions), f"{kernel.__module__}.{kernel.__qualname__}"
    while name in known:
        name += "'"
    run = kernel if inspect.isfunction(kernel) else kernel.apply
    known[name] = Description(name, run, signature_of(kernel), equation, halo or {})
    return lambda *args, **kwargs: _call(name, args, kwargs)


@torch.compiler.allow_in_graph
def _call(name: str, args: Any, kwargs: Any) -> Any:
    return call_as_op(process_state.part(_Descriptions)[name], args, kwargs)
