"""A recurrence as two custom ops. With no layout they work on full tensors, and partitioning fills one in.

`kernels.recurrence` gives the shapes of the tokens' tensors. States are ``(documents, batch, heads, keys, values)``.
With no `borders`, each row is one document.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout
from cp_compile.kernels.recurrence import CHUNK, Tokens
from cp_compile.ops.library import define, new_token, without_autocast
from cp_compile.recurrence.engine import Recurrence, Saved, allocate

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? initial, Tensor? borders,"
    " SymInt[] layout, str group, Tensor? token"
)
#: The arguments from ``layout`` on, for a call that is not sharded.
UNSHARDED: tuple[Any, ...] = ([], "", None)


def _start(args: Sequence[Any]) -> Recurrence:
    *tokens, initial, borders, numbers, name, _ = args
    group = Group.named(name)
    layout = Layout.decode(numbers) if numbers else Layout.contiguous(tokens[0].shape[1], 1)
    starts = [0] if borders is None else group.read(borders).tolist()[:-1]
    return Recurrence(Tokens(*tokens), initial, [*starts, layout.length], layout, group)


def _forward(*args: Any) -> tuple[Tensor, ...]:
    with without_autocast(args[0].device):
        out, final, saved = _start(args).forward()
    return out, final, *saved, new_token(out)


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    borders = args[6]
    out, final, saved = allocate(Tokens(*args[:5]), 1 if borders is None else borders.shape[0] - 1)
    return out, final, *saved, new_token(out)


def _backward(*args: Any) -> list[Tensor]:
    *call, grad_out, grad_final, influence, transfers, states = args
    with without_autocast(grad_out.device):
        return [*_start(call).backward(grad_out, grad_final, Saved(influence, transfers, states)), new_token(grad_out)]


#: Returns the outputs, the last states, the fields of `Saved`, and a token.
recurrence = define(f"recurrence({_CALL}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)", _forward, _fake_forward)
#: Returns the gradient of each float tensor that is given, and a token.
recurrence_backward = define(
    f"recurrence_backward({_CALL}, Tensor grad_out, Tensor? grad_final, Tensor influence, Tensor transfers,"
    " Tensor states) -> Tensor[]",
    _backward,
    lambda *args: [*(x.new_empty(x.shape) for x in args[:6] if x is not None), new_token(args[0])],
)
RECURRENCE = (recurrence, recurrence_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output[2:5])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_final: Tensor | None, *_: Any) -> tuple[Any, ...]:
    inputs, saved = ctx.saved_tensors[:7], ctx.saved_tensors[7:]
    grad_out = torch.zeros_like(inputs[2]) if grad_out is None else grad_out
    grads = iter(recurrence_backward(*inputs, *UNSHARDED, grad_out, grad_final, *saved))
    return *(x if x is None else next(grads) for x in inputs[:6]), *[None] * 4


torch.library.register_autograd(recurrence, _differentiate, setup_context=_save)


def _flops(q: Any, k: Any, v: Any, g: Any, beta: Any, *_: Any, **__: Any) -> int:
    """Of the chunked form on one device. The arguments are shapes."""
    (batch, length, heads, width), keys = v, k[3]
    with_state, within_chunk = (2, 1) if beta is None else (3, 2)
    return 2 * batch * length * heads * (with_state * keys * width + within_chunk * CHUNK * (keys + width))


register_flop_formula(recurrence.overloadpacket)(_flops)
register_flop_formula(recurrence_backward.overloadpacket)(lambda *shapes, **_: 2 * _flops(*shapes))
