"""Defines custom ops in the ``cp_compile`` namespace."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cp_compile.compat.tensors import OpOverload, library_of

_library = torch.library.Library("cp_compile", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], replay: Any = None) -> OpOverload:
    """Register an op that accepts any strides. CUDA graphs cannot capture it.

    With `replay`, that function is an overload which they can. See `replayable`.
    """
    name = schema.partition("(")[0]
    overloads = [(name, run, [torch.Tag.cudagraph_unsafe])]
    if replay:
        overloads.append((f"{name}.replayable", replay, []))
    for overload, function, tags in overloads:
        _library.define(overload + schema.removeprefix(name), tags=(torch.Tag.flexible_layout, *tags))
        _library.impl(overload, torch.compiler.disable(torch.no_grad()(function)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"cp_compile::{overload}", fake, lib=_library)
    return getattr(torch.ops.cp_compile, name).default


def replayable(op: Any) -> OpOverload | None:
    """The twin of one of our ops that CUDA graphs may capture, if it has one."""
    return getattr(op.overloadpacket, "replayable", None) if library_of(op) == "cp_compile" else None


def new_token(like: Tensor) -> Tensor:
    """On the op's own device, since CUDA graphs end at a CPU tensor."""
    return torch.empty(1, dtype=torch.uint8, device=like.device)


def without_autocast(device: torch.device) -> Any:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def register_derivative(op: OpOverload, derivative: Callable[..., Tensor]) -> None:
    """For an op of one tensor. `derivative` takes the gradient in its place."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rest = inputs[1:]

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return derivative(grad, *ctx.rest), *[None] * len(ctx.rest)

    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
