"""Logits that a graph returns beside their loss. They are computed only if somebody reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile import collectives, sharded
from cp_compile import torch_internals as internals
from cp_compile.agreement import verify
from cp_compile.borrowed import Borrowed
from cp_compile.lazy import untraced
from cp_compile.sharded import Contents, ShardedTensor


class Step(NamedTuple):
    """A function or a method's name, with its arguments after the tensor."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Head(NamedTuple):
    """How the logits follow from the hidden states."""

    weights: Sequence[int]  # the inputs of the graph that are the linear layer's weight and bias
    tail: Sequence[Step]
    example: Tensor  # fake logits

    def run(self, hidden: Tensor, *weights: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            x = F.linear(hidden, *(weight.to(hidden.dtype) for weight in weights))
            for target, args, kwargs in self.tail:
                x = getattr(x, target)(*args, **kwargs) if isinstance(target, str) else target(x, *args, **kwargs)
        return x


class _Postponed(Contents):
    def __init__(self, known: Contents, compute: Callable[[], Tensor], like: Tensor) -> None:
        vars(self).update(vars(known), _compute=compute, _like=like)
        del self.data

    @property
    def like(self) -> Tensor:
        return self._like  # type: ignore[attr-defined]

    @functools.cached_property
    def data(self) -> Tensor:  # type: ignore[override]
        with internals.real_tensors(), torch.no_grad():
            local = vars(self)["_compute"]()
        del vars(self)["_compute"]
        internals.maybe_mark_dynamic(local, self.edge.dim)
        return local


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, whole: ShardedTensor, hidden: Tensor, *weights: Tensor) -> ShardedTensor:
        states, borrowed = hidden.detach(), [Borrowed(x, hidden.grad_fn) for x in weights]
        ctx.inputs = inputs = lambda: [states, *(x.read() for x in borrowed)]
        ctx.head, ctx.place = head, sharded.Place.of(whole)
        ctx.set_materialize_grads(False)
        like = hidden.new_empty([0] * hidden.ndim, dtype=head.example.dtype)
        contents = _Postponed(whole._contents, lambda: head.run(*inputs()), like)
        return ShardedTensor(contents, (*whole.shape[:-1], len(weights[0])))

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        local, group = ctx.place.local_gradient(grad), ctx.place.group
        sharded.check_gradients(group, ctx.place.identity, {})
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in ctx.inputs()]
            hidden, *partial = torch.autograd.grad(ctx.head.run(*leaves), leaves, local)
        verify(group)
        return None, None, hidden, *collectives.all_reduce(group, partial, "sum")


def postponed(head: Head, hidden: Tensor, local: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`local` is what the graph returned, and `hidden` the whole tensor that it stands for."""
    if not isinstance(hidden, ShardedTensor) or hidden.sharded_dim == hidden.ndim - 1:
        return head.run(hidden, *weights)
    if internals.is_faking():
        return head.run(hidden, *(x.new_empty(x.shape) for x in weights))
    return _Logits.apply(head, hidden.detach(), local, *weights)
