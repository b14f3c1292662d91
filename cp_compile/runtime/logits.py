"""Logits that a graph returns beside their loss. They are computed only if somebody reads them."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.agreement import verify
from cp_compile.compat.tensors import is_faking, real_tensors
from cp_compile.ir.convention import LogitsOutput
from cp_compile.runtime import sharded
from cp_compile.runtime.activity import Work, activity
from cp_compile.runtime.borrowed import Borrowed
from cp_compile.runtime.contents import AnyContents, Contents
from cp_compile.runtime.lazy import untraced
from cp_compile.runtime.sharded import ShardedTensor


def _compute(head: LogitsOutput, hidden: Tensor, *weights: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        x = F.linear(hidden, *(weight.to(hidden.dtype) for weight in weights))
        for op in head.tail:
            x = op(x)
    return x


class _Postponed(Contents):
    def __init__(self, known: AnyContents, compute: Callable[[], Tensor], like: Tensor) -> None:
        vars(self).update(vars(known), _compute=compute, _like=like)
        del self.data

    @property
    def like(self) -> Tensor:
        return self._like  # type: ignore[attr-defined]

    def free_copy(self) -> Contents | None:
        return None if "data" in vars(self) else copy.copy(self)

    @functools.cached_property
    def data(self) -> Tensor:  # type: ignore[override]
        with real_tensors(), torch.no_grad():
            local = vars(self)["_compute"]()
        del vars(self)["_compute"]
        return local


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: LogitsOutput, full_tensor: ShardedTensor, hidden: Tensor, *weights: Tensor
    ) -> ShardedTensor:
        states, borrowed = hidden.detach(), [Borrowed(x, hidden.grad_fn) for x in weights]
        ctx.inputs = inputs = lambda: [states, *(x.read() for x in borrowed)]
        ctx.head, ctx.origin = head, sharded.Origin.of(full_tensor)
        ctx.set_materialize_grads(False)
        like = hidden.new_empty([0] * hidden.ndim, dtype=head.example.dtype)
        contents = _Postponed(full_tensor._contents, lambda: _compute(head, *inputs()), like)
        return ShardedTensor(contents, (*full_tensor.shape[:-1], len(weights[0])))

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        local, group = ctx.origin.local_gradient(grad), ctx.origin.group
        sharded.check_gradients(group, ctx.origin.identity, {})
        with torch.enable_grad(), activity.doing(Work({}, group.size)):
            leaves = [x.detach().requires_grad_() for x in ctx.inputs()]
            hidden, *partial = torch.autograd.grad(_compute(ctx.head, *leaves), leaves, local)
        verify(group)
        return None, None, hidden, *collectives.all_reduce(group, partial, "sum")


def postponed(head: LogitsOutput, hidden: Tensor, local: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`local` is what the graph returned, and `hidden` the full tensor that it stands for."""
    if not isinstance(hidden, ShardedTensor) or hidden.sharded_dim == hidden.ndim - 1:
        return _compute(head, hidden, *weights)
    if is_faking():
        return _compute(head, hidden, *(x.new_empty(x.shape) for x in weights))
    return _Logits.apply(head, hidden.detach(), local, *weights)
