"""The ops whose rows and tokens the sharding rules do not tell: attention, routing to experts, and causal ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from cp_compile import ops
from cp_compile.attention.ops import attention, attention_backward
from cp_compile.ir.sizes import as_sympy, same
from cp_compile.ops.opaque import opaque, opaque_backward
from cp_compile.passes.nodes import (
    arguments,
    aten,
    first_entry,
    is_tensor,
    packet,
    prims,
    results_of,
    tensor_operands,
    value,
    values,
)
from cp_compile.passes.prefixes.axes import Axes, Axis, How, TokenAxes, TokenStrategy
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.passes.sharding.rules.opaque import described
from cp_compile.passes.sharding.rules.products import GROUPED_DIMS
from cp_compile.passes.sharding.rules.sorted_tokens import sort_order
from cp_compile.recurrence.ops import RECURRENCE, recurrence

Special = Callable[[Node, TokenAxes], TokenStrategy | None]
_SPECIAL: dict[Any, Special] = {}
NONE = Axes()


def special_strategy(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    found = _grouped if "grouped_mm" in str(node.target) else _SPECIAL.get(node.target) or _SPECIAL.get(packet(node))
    return found(node, axes) if found else None


def _special(*targets: Any) -> Callable[[Special], Special]:
    def register(function: Special) -> Special:
        _SPECIAL.update(dict.fromkeys(targets, function))
        return function

    return register


def _by_name(node: Node, names: tuple[str, ...], axes: Axes) -> list[Axes]:
    """For each tensor operand."""
    found: list[Axes] = []
    for name, arg in arguments(node).items():
        found += [axes if name in names else NONE for x in (arg if isinstance(arg, list) else [arg]) if is_tensor(x)]
    return found


@_special(ops.pack_rows, ops.pack_gradient, ops.unpack_rows, ops.unpack_gradient)
def _marker(node: Node, _: TokenAxes) -> TokenStrategy:
    rows, packs = Axes.at(*node.args[1]), node.target in (ops.pack_rows, ops.pack_gradient)
    return TokenStrategy([rows if packs else NONE], [NONE if packs else rows], How.MARKER)


@_special(aten.embedding)
def _embedding(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    is_of_tokens = value(node).ndim == 3 and axes.spans(value(node), (0, 1))
    return TokenStrategy([NONE, Axes.at(0, 1)], [Axes.at(0, 1)]) if is_of_tokens else None


@_special(attention, attention_backward)
def _attention(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    if not all(axes.spans(value(x), (0, 2)) for x in node.args[:2]):
        return None
    rows = Axes.at(0, 2)
    operands = _by_name(node, ("q", "k", "v", "grad_out", "out", "lse", "grad_lse"), rows)
    return TokenStrategy(operands, [rows] * 3 + [NONE] * (len(results_of(node)) - 3), How.ATTENTION)


# Routing. A sort of the tokens' entries, with the look-ups by its order and back, is the same for any set of tokens.


@_special(aten.sort)
def _sort(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    held = axes.held(node.args[0])
    if value(node.args[0]).ndim != 1 or not held.can_be_packed:
        return None
    return TokenStrategy([held], [held._replace(order=node), held._replace(order=node, is_index=True)])


@_special(aten.div.Tensor_mode, aten.floor_divide)
def _token_of_entry(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    order = sort_order(node)[0]
    return TokenStrategy([axes.held(order)], [axes.held(order)]) if order and axes.held(order).is_index else None


@_special(aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put)
def _by_order(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    named = arguments(node)
    index, *others = named["indices"]
    if others or index is None or not (held := axes.held(index)).is_index:
        return None
    copies, rows = sort_order(index)[1], held._replace(is_index=False)
    if not all(x and same(x.inner % copies, 0) for x in held[:2]):
        return None
    batch, sequence = (Axis(0, x.outer, x.inner // copies) for x in held[:2] if x)
    table = Axes(batch, sequence)
    if not same(value(index).shape[0], value(named["self"]).shape[0] * copies):
        return None
    if "values" not in named:
        return TokenStrategy([table, held], [rows])
    is_by_entry = value(named["values"]).ndim == value(node).ndim and (copies == 1 or named["accumulate"])
    return TokenStrategy([table, held, rows], [table]) if is_by_entry else None


def counted_keys(borders: Node) -> Node | None:
    """If `borders` is the running sum of a histogram, what that is of."""
    counted = []
    while packet(borders) in (aten.cumsum, aten.histc, prims.convert_element_type, aten.alias):
        counted += [packet(borders)] if packet(borders) in (aten.cumsum, aten.histc) else []
        if packet(borders) is aten.histc and not arguments(borders)["min"] < arguments(borders)["max"]:
            return None
        borders = borders.args[0]
    return borders if counted == [aten.cumsum, aten.histc] else None


def _grouped(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    """Equal tokens are sure to be in one group only if the groups are counted from the keys of the sort."""
    operands = tensor_operands(node)
    dims = GROUPED_DIMS.get(tuple(value(x).ndim for x in operands))
    held = next((x for x in map(axes.held, operands) if x.order), None)
    if not (dims and held and held.order and held.batch and held.sequence):
        return None
    keys = counted_keys(operands[2])
    if keys is None or (keys is not held.order.args[0] and producer_of(keys) != (held.order, 0)):
        return None
    batch, sequence = held.batch, held.sequence
    inputs, outputs = (
        [NONE if dim is None else Axes(batch._replace(dim=dim), sequence._replace(dim=dim), held.order) for dim in side]
        for side in dims
    )
    return TokenStrategy(inputs, outputs, How.GROUPED)


# Causal ops. Equal beginnings give equal results, and it is all one to their gradients which of the rows gets a sum.


@_special(*RECURRENCE)
def _recurrence(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    named, rows = arguments(node), Axes.at(0, 1)
    if not axes.spans(value(named["v"]), (0, 1)) or named["initial"] or named.get("grad_final"):
        return None
    count = 1 if node.target is recurrence else len(results_of(node)) - 1
    operands = _by_name(node, ("q", "k", "v", "g", "beta", "grad_out"), rows)
    return TokenStrategy(operands, [rows] * count + [NONE] * (len(results_of(node)) - count), How.UNPACKED)


@_special(opaque, opaque_backward)
def _with_halo(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    """A described function that reads some tokens before each, and none after."""
    call, operands, results = described(node)
    dims = axes.held(tensor_operands(node)[0]).dims
    if not dims or not call.halo:
        return None
    labels = [operands[0].labels[dim] for dim in dims]
    if list(call.halo) != labels[1:] or call.halo[str(labels[1])][1] or str(labels[0]).startswith(("_", "None")):
        return None
    found = [[list(x.labels).index(label) for label in labels if label in x.labels] for x in operands + results]
    if any(len(each) == 1 for each in found):
        return None
    everything = [Axes.at(*each) if each else NONE for each in found]
    return TokenStrategy(everything[: len(operands)], everything[len(operands) :], How.UNPACKED)


def _moved(held: Axes, fake: torch.Tensor, shift: Any, axes: TokenAxes) -> Axes | None:
    """The axes of `fake`, which has the entries of a tensor with `held` axes `shift` places later."""
    dims = held._replace(lead=None).dims
    if not dims or not isinstance(shift := as_sympy(shift), int):
        return None
    lead = (held.lead or 0) + shift
    return held._replace(lead=None if lead == 0 and axes.spans(fake, dims) else lead)


def _is_along(held: Axes, dim: int, fake: torch.Tensor) -> bool:
    return held.sequence is not None and held.sequence.dim == dim % fake.ndim


@_special(aten.constant_pad_nd)
def _pad(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    held, pad = axes.held(node.args[0]), values(node.args[1])
    moved = len(pad) == 2 and _is_along(held, -1, value(node)) and _moved(held, value(node), pad[0], axes)
    return TokenStrategy([held], [moved], How.UNPACKED) if moved and value(node).is_floating_point() else None


@_special(aten.slice)
def _slice(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    named, held = arguments(node), axes.held(node.args[0])
    if held.lead is None or not _is_along(held, named["dim"], value(node)) or named["step"] != 1:
        return None
    moved = _moved(held, value(node), -first_entry(named["start"], value(named["self"]).shape[named["dim"]]), axes)
    return moved and TokenStrategy([held], [moved], How.UNPACKED)


@_special(aten.slice_scatter)
def _slice_scatter(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    """The gradient of a slice that drops a convolution's padding."""
    named, held = arguments(node), axes.held(node.args[1])
    if not _is_along(held, named["dim"], value(node)) or named["step"] != 1 or packet(named["self"]) is not aten.full:
        return None
    if held.lead is None and same(value(node).numel(), value(named["src"]).numel()):
        return None
    moved = _moved(held, value(node), first_entry(named["start"], value(node).shape[named["dim"]]), axes)
    return moved and TokenStrategy([NONE, held], [moved], How.UNPACKED)


@_special(aten.convolution, aten.convolution_backward)
def _convolution(node: Node, axes: TokenAxes) -> TokenStrategy | None:
    named = arguments(node)
    held, weight = axes.held(named["input"]), value(named["weight"])
    if (
        held._replace(lead=None).dims != (0, 2)
        or weight.ndim != 3
        or named["transposed"]
        or list(named["stride"]) != [1]
    ):
        return None
    shift = value(named["padding"][0]) - (weight.shape[2] - 1) * named["dilation"][0]
    moved = _moved(held, value(named.get("grad_output", node)), shift, axes)
    if moved is None:
        return None
    if packet(node) is aten.convolution:
        return TokenStrategy(_by_name(node, ("input",), held), [moved], How.UNPACKED)
    return TokenStrategy([moved, held, NONE], [held, NONE, NONE], How.UNPACKED)
