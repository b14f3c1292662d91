"""Attention as two custom ops, so that it is one node forward and one backward.

Capture leaves the layouts empty, which means full tensors on one rank. Partitioning fills them in.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.attention import masking
from cp_compile.attention.cost import Widths
from cp_compile.attention.digest import compare_plans
from cp_compile.attention.engine import Attention
from cp_compile.attention.listed import ListedAttention, merge
from cp_compile.attention.plan import Call, Plan, Plans
from cp_compile.comm.group import Group
from cp_compile.ir import expr
from cp_compile.ir.layout import Layout
from cp_compile.ir.spec import Spec
from cp_compile.kernels.accumulator import statistics_dtype, tokens_major
from cp_compile.kernels.interface import PRODUCTS, Upstream
from cp_compile.kernels.wire import Field, padded
from cp_compile.ops.library import define, new_token, without_autocast

_CALL = "Tensor q, Tensor k, Tensor v, Tensor[] operands, SymInt[] scalars, Tensor? seed, str spec"
_PLACE = "SymInt[] q_layout, SymInt[] kv_layout, str group, Tensor[] digest, Tensor? token"
#: The arguments from ``q_layout`` on, for a call that is not sharded.
UNSHARDED: tuple[Any, ...] = ([], [], "", [], None)


def row_bytes(spec: Spec, number: int, operand: Tensor, item_bytes: int) -> int:
    """What a row operand, or its gradient, adds to a message for each query. Also on a rank with no queries."""
    dim = next(load.args.index(expr.ROW) for load in expr.loads(spec.score) if load.value == number)
    return padded(item_bytes * math.prod(operand.shape[:dim] + operand.shape[dim + 1 :]))


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    q_layout: Sequence[int],
    kv_layout: Sequence[int],
    group: Group,
) -> Call:
    rows, columns = (Layout.decode(numbers) if numbers else None for numbers in (q_layout, kv_layout))
    lengths = rows.length if rows else q.shape[2], columns.length if columns else k.shape[2]
    parsed = Spec.from_text(spec)
    by_row = sum(row_bytes(parsed, i, operands[i], operands[i].element_size()) for i in parsed.row_operands)
    widths = Widths(q.shape[0], q.shape[3], v.shape[3], q.element_size(), by_row)
    heads = q.shape[1], k.shape[1]
    return Call(parsed, group, rows, columns, *lengths, *heads, widths, tuple(scalars), q.device)


def mask_operands(spec: Spec) -> list[int]:
    """The operands whose values a plan depends on."""
    return [i for i in masking.split(spec.score).operands if i not in spec.row_operands]


def _call_of(args: Sequence[Any]) -> Call:
    q, k, v, operands, scalars, _, spec, q_layout, kv_layout, name, *_ = args
    return describe(q, k, v, operands, scalars, spec, q_layout, kv_layout, Group.named(name))


def _start(args: Sequence[Any], is_replayed: bool) -> Attention:
    q, k, v, operands, scalars, seed, spec, q_layout, kv_layout, name, digest, _ = args
    group = Group.named(name)

    def make_plan() -> Plan:
        call = _call_of(args)
        on_host: list[Tensor | None] = [None] * len(operands)
        for i, copied in zip(mask_operands(call.spec), digest[1:]):
            on_host[i] = copied if copied.shape == operands[i].shape else group.read(operands[i])
        return Plan(call, on_host)

    types = tuple((x.shape, x.dtype) for x in (q, k, v, *operands))
    mask_values = tuple(digest[0].tolist()) if digest else ()
    key = spec, q.device, types, tuple(scalars), tuple(q_layout), tuple(kv_layout), mask_values
    plan = group.part(Plans).find(key, make_plan, is_replayed)
    return Attention(plan, q, k, v, operands, seed)


def _parts(args: Sequence[Any], is_replayed: bool) -> tuple[Attention | None, ListedAttention | None]:
    """What attends to the keys that the mask leaves visible, and what attends to those that are listed."""
    q, k, v, operands, _, _, text, *_ = args
    spec = Spec.from_text(text)
    listed = ListedAttention(_call_of(args), q, k, v, operands) if spec.listed else None
    return None if spec.only_listed else _start(args, is_replayed), listed


def flops(op: Any, args: Sequence[Any]) -> tuple[int, bool]:
    """Of a call of either op, over all ranks, and whether the ranks share them."""
    call = _call_of(args)
    plan = None if call.spec.only_listed else _start(args[:12], is_replayed=False).plan
    products = 2 if op.overloadpacket is attention.overloadpacket else PRODUCTS - 2
    return products * flops_per_product(call, plan, args[3]), is_shared(call)


def is_shared(call: Call) -> bool:
    return call.group.size > 1 or call.spec.folded_over > 1


def flops_per_product(call: Call, plan: Plan | None, operands: Sequence[Tensor]) -> int:
    pairs = int(plan.cost.pairs.sum()) * len(plan.head_groups) if plan else 0
    if call.spec.listed:
        pairs += call.widths.batch * call.heads * call.q_length * operands[-1].shape[3]
    return call.spec.folded_over * pairs * (call.widths.key + call.widths.value)


def _forward(*args: Any, is_replayed: bool = False) -> tuple[Tensor, ...]:
    with without_autocast(args[0].device):
        masked, listed = _parts(args, is_replayed)
        if masked:
            compare_plans(masked.plan, [masked.scoring.operands[i] for i in mask_operands(masked.call.spec)])
        out, lse = functools.reduce(merge, [part.forward() for part in (masked, listed) if part])
    level = masked.level if masked else None
    return out, lse, torch.zeros_like(lse) if level is None else level, new_token(out)


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    lse = q.new_empty(q.shape[:3], dtype=statistics_dtype(q.dtype))
    return tokens_major(q.shape, Field.of(v), q.device), lse, torch.empty_like(lse), new_token(q)


def _backward(*args: Any, is_replayed: bool = False) -> list[Tensor]:
    *call, grad_out, out, lse, grad_lse, wanted = args
    with without_autocast(out.device):
        (masked, listed), upstream = _parts(call, is_replayed), Upstream(grad_out, out, lse, grad_lse)
        grads = masked.backward(upstream, wanted) if masked else []
        if listed:  # then no operand is wanted
            more = listed.backward(upstream)
            grads = [x.add_(y) for x, y in zip(more, grads)] or more
    return [*grads, new_token(out)]


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, operands: list[Tensor], *args: Any) -> list[Tensor]:
    grads = [tokens_major(x.shape, Field.of(x), x.device) for x in (q, k, v)]
    return [*grads, *(operands[i].new_empty(operands[i].shape) for i in args[-1]), new_token(q)]


#: Returns out, lse, level and a token. The true log-sum-exp is ``lse + level``.
attention = define(
    f"attention({_CALL}, {_PLACE}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    fake_forward,
    functools.partial(_forward, is_replayed=True),
)
#: Returns the gradients of q, k, v and the wanted operands, and a token.
attention_backward = define(
    f"attention_backward({_CALL}, {_PLACE}, Tensor grad_out, Tensor out, Tensor lse, Tensor? grad_lse,"
    " int[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
    functools.partial(_backward, is_replayed=True),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, operands, ctx.scalars, seed, ctx.spec = inputs[:7]
    ctx.wanted = [i for i, x in enumerate(operands) if x.requires_grad]
    ctx.save_for_backward(q, k, v, seed, *output[:2], *operands)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    q, k, v, seed, out, lse, *operands = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    call = q, k, v, operands, ctx.scalars, seed, ctx.spec, *UNSHARDED
    dq, dk, dv, *rest = attention_backward(*call, grad_out, out, lse, grad_lse, ctx.wanted)
    grads = dict(zip(ctx.wanted, rest))
    # Autograd cannot tell an empty list of numbers from a list of tensors.
    nothing: list[Any] = [[] if arg == [] else None for arg in (ctx.scalars, None, None, *UNSHARDED)]
    return dq, dk, dv, [grads.get(i) for i in range(len(operands))], *nothing


torch.library.register_autograd(attention, _differentiate, setup_context=_save)
