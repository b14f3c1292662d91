"""A function that we cannot see into, such as a Triton kernel's wrapper, as two custom ops.

The backward op calls it again under autograd, so only its arguments are saved.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_compile.comm.state import process_state
from cp_compile.compat.autograd import recording_within_an_op
from cp_compile.compat.tensors import storage_id
from cp_compile.ir.sizes import Size, same
from cp_compile.ops.library import define


class TensorType(NamedTuple):
    #: For each dimension its label, or else its size.
    labels: Sequence[Hashable | None]
    sizes: Sequence[int | None]
    dtype: torch.dtype
    #: The dimensions from the outermost in memory.
    order: list[int]


@dataclass(frozen=True)
class OpaqueCall:
    """A function with its constant arguments, for tensors of any size along the labelled dimensions."""

    #: From the tensor arguments to the tensor results.
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    #: From tensor results to what the function returns.
    returning: Callable[[Sequence[Tensor]], Any]
    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    #: By label, how many entries before and after its own each output reads.
    halo: Mapping[str, tuple[int, int]]


class OpaqueCalls(dict[str, OpaqueCall]):
    """Under a text that says all about each, since it goes into Inductor's cache key."""


def call_named(key: str) -> OpaqueCall:
    return process_state.part(OpaqueCalls)[key]


def _like(x: Tensor, kind: TensorType, shape: Sequence[Size]) -> Tensor:
    return torch.empty_permuted(shape, kind.order, dtype=kind.dtype, device=x.device)


def _as(x: Tensor, kind: TensorType, copies: bool = False) -> Tensor:
    """Dense, and in the order that the program had. A kernel may count on both."""
    return x if x.permute(kind.order).is_contiguous() and not copies else _like(x, kind, x.shape).copy_(x)


def _forward(tensors: list[Tensor], key: str) -> list[Tensor]:
    call, taken, results = call_named(key), set(map(storage_id, tensors)), []
    for x, kind in zip(call.run(list(map(_as, tensors, call.operands))), call.results):
        results.append(_as(x, kind, copies=storage_id(x) in taken or bool(x.storage_offset())))
        taken.add(storage_id(x))
    return results


def _fake_forward(tensors: list[Tensor], key: str) -> list[Tensor]:
    call = call_named(key)
    sizes: dict[Hashable, Size] = {}
    for x, kind in zip(tensors, call.operands):
        sizes |= {label: size for label, size in zip(kind.labels, x.shape) if label not in sizes or not same(size, 1)}
    shapes = ([sizes[label] if n is None else n for label, n in zip(x.labels, x.sizes)] for x in call.results)
    return [_like(tensors[0], kind, shape) for kind, shape in zip(call.results, shapes)]


def _backward(
    tensors: list[Tensor], grads: list[Tensor], given: list[int], wanted: list[int], key: str
) -> list[Tensor]:
    """It works on copies, since backward kernels often write over what they are given."""
    call = call_named(key)
    copies = [_as(x, kind, copies=True) for x, kind in zip(tensors, call.operands)]
    upstream = [_as(x, call.results[number], copies=True) for x, number in zip(grads, given)]
    with recording_within_an_op():
        leaves = [copies[number].requires_grad_() for number in wanted]
        results = call.run(copies)
        pairs = [(results[number], grad) for number, grad in zip(given, upstream) if results[number].requires_grad]
        found = torch.autograd.grad([x for x, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True)
    return [_as(x, call.operands[number], copies=True) for x, number in zip(found, wanted)]


def _fake_backward(tensors: list[Tensor], grads: Any, given: Any, wanted: list[int], key: str) -> list[Tensor]:
    return [_like(tensors[number], call_named(key).operands[number], tensors[number].shape) for number in wanted]


opaque = define("opaque(Tensor[] tensors, str key) -> Tensor[]", _forward, _fake_forward)
#: `grads` are those of the results numbered `given`. It returns those of the tensors numbered `wanted`.
opaque_backward = define(
    "opaque_backward(Tensor[] tensors, Tensor[] grads, int[] given, int[] wanted, str key) -> Tensor[]",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.key = inputs
    ctx.wanted = [number for number, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    tensors, given = list(ctx.saved_tensors), [number for number, x in enumerate(grads) if x is not None]
    found = dict(zip(ctx.wanted, opaque_backward(tensors, [grads[i] for i in given], given, ctx.wanted, ctx.key)))
    return [found.get(number) for number in range(len(tensors))], None


torch.library.register_autograd(opaque, _differentiate, setup_context=_save)
