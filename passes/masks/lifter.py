"""Turns the ops that would fill a tensor into an expression for one of its entries."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from cp_compile.compat.autograd import clamp_passes_ties
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import real_tensors
from cp_compile.ir import expr
from cp_compile.ir.expr import Expr, apply, cast
from cp_compile.ir.sizes import Size, as_sympy, nominal, same
from cp_compile.passes.nodes import arguments, aten, first_entry, index_dims, is_tensor, packet, prims, value, values

Index = tuple[Expr, ...]
ZERO = expr.const(0)
#: Arithmetic in these overflows where ours, in int64, would not.
_WRAPPING = (torch.uint8, torch.int8, torch.int16)


class Opaque(Exception):
    """An op has no formula."""


class Lifter:
    """Collects the tensors and sizes that expressions read. Subclasses say how far to look back."""

    def __init__(self) -> None:
        self._tensors: list[Node] = []
        self._sizes: list[Size] = []
        self.read: Callable[[Node, Index], Expr] = functools.cache(self._read)

    def _read(self, node: Node, index: Index) -> Expr:
        """The entry of `node` at `index`."""
        raise NotImplementedError

    def load(self, node: Node, index: Index) -> Expr:
        if node not in self._tensors:
            self._tensors.append(node)
        dtype = value(node).dtype
        return cast(expr.load(self._tensors.index(node), index, dtype), dtype)

    def number(self, x: Any, dtype: torch.dtype = torch.int64) -> Expr:
        x = value(x)
        if isinstance(x, torch.SymInt) and not isinstance(as_sympy(x), int):
            if not any(same(x, known) for known in self._sizes):
                self._sizes.append(x)
            return cast(expr.scalar([same(x, known) for known in self._sizes].index(True)), dtype)
        if isinstance(x, torch.SymFloat) and x.node.has_hint():
            x = float(x)
        if not isinstance(as_sympy(x), bool | int | float):
            raise Opaque
        return expr.const(as_sympy(x), expr.widen(dtype))

    def broadcast(self, x: Any, index: Index, dtype: torch.dtype) -> Expr:
        """A tensor or a number as an operand of a pointwise op of `dtype`."""
        if not is_tensor(x):
            return self.number(x, dtype)
        return cast(self.at(x, index[len(index) - value(x).ndim :]), expr.widen(dtype))

    def at(self, node: Node, index: Sequence[Expr]) -> Expr:
        return self.read(node, self.within(node, index))

    @staticmethod
    def within(node: Node, index: Sequence[Expr]) -> Index:
        """`index` with 0 along the dimensions that `node` broadcasts."""
        return tuple(ZERO if same(n, 1) else i for i, n in zip(index, value(node).shape))

    def look_up(self, table: Node, index: Sequence[Expr]) -> Expr:
        """The entry at computed indices, which count from the end if they are negative."""
        entry = self.at(table, index)
        if all(i.op == "var" or i is ZERO for i in index) or entry is self.load(table, tuple(index)):
            return entry
        sizes = map(self.number, value(table).shape)
        return self.at(table, [apply("where", apply("lt", i, 0), apply("add", i, n), i) for i, n in zip(index, sizes)])

    def translate(self, node: Node, index: Index) -> Expr:
        """The formula of an ATen node in terms of its operands."""
        translation = _TRANSLATIONS.get(packet(node))
        if translation is None or not is_tensor(node) or value(node).is_complex() or node.target is aten.view.dtype:
            raise Opaque
        if value(node).dtype in _WRAPPING and translation in (_arithmetic, _sum, _quotient, _iota):
            raise Opaque
        try:
            return cast(translation(self, node, index, arguments(node)), value(node).dtype)
        except GuardOnDataDependentSymNode:
            raise Opaque from None

    def collect(self, root: Expr) -> tuple[Expr, list[Node], list[Size]]:
        """`root`, renumbered to read only the tensors and sizes returned with it."""
        used = {op: list(dict.fromkeys(x.value for x in expr.walk(root) if x.op == op)) for op in ("load", "scalar")}

        def renumber(node: Expr, args: list[Expr]) -> Expr | None:
            if node.op not in used:
                return None
            number = used[node.op].index(node.value)
            return expr.load(number, args, node.dtype) if node.op == "load" else expr.scalar(number)

        tensors, sizes = [self._tensors[i] for i in used["load"]], [self._sizes[i] for i in used["scalar"]]
        return expr.rewrite(root, renumber), tensors, sizes


Translation = Callable[[Lifter, Node, Index, dict[str, Any]], Expr]
_TRANSLATIONS: dict[Any, Translation] = {}


def _translates(*ops: Any) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return register


def _op(name: str) -> Callable[..., Expr]:
    """The expression op; on booleans, the logical op that torch performs for it."""
    logical = {"add": "or", "max": "or", "mul": "and", "min": "and"}
    return lambda *args: apply(logical.get(name, name) if args[0].dtype == torch.bool else name, *args)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    quotient = apply("floordiv", apply("abs", a), apply("abs", b))
    return apply("where", apply("xor", apply("lt", a, 0), apply("lt", b, 0)), apply("neg", quotient), quotient)


def _clamp(op: str, x: Expr, bound: Expr) -> Expr:
    """At the bound, a maximum passes on half the gradient, and a clamp all or none. A huge bound is never met."""
    is_huge = bound.op == "const" and abs(bound.value) > 6e4
    if is_huge or not x.dtype.is_floating_point:
        return _op(op)(x, bound)
    is_beyond = apply("lt" if clamp_passes_ties() else "le", *((x, bound) if op == "max" else (bound, x)))
    return apply("where", is_beyond, bound, x)


#: Pointwise ops that compute in the type of their result.
_ARITHMETIC: dict[Any, Callable[..., Expr]] = {
    **{getattr(aten, name): _op(name) for name in ("mul", "pow", "neg", "abs", "exp", "log", "tanh")},
    **{getattr(aten, name): _op(name) for name in ("sigmoid", "sqrt", "sin", "cos")},
    **{
        getattr(aten, f"{kind}_{name}"): _op(name)
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor", "not")
    },
    aten.minimum: _op("min"),
    aten.maximum: _op("max"),
    aten.clamp_max: lambda x, top: _clamp("min", x, top),
    aten.clamp_min: lambda x, floor: _clamp("max", x, floor),
    aten.remainder: _op("mod"),
    aten.floor_divide: _op("floordiv"),
    aten.fmod: lambda a, b: apply("sub", a, apply("mul", b, _truncated_quotient(a, b))),
    aten.floor: lambda x: apply("floor", x) if x.dtype.is_floating_point else x,
    aten.relu: lambda x: apply("where", apply("le", x, 0), 0, x),
    aten.reciprocal: lambda x: apply("div", 1, x),
    aten.rsqrt: lambda x: apply("div", 1, apply("sqrt", x)),
    aten.exp2: lambda x: apply("pow", 2, x),
    aten.log1p: lambda x: apply("log", apply("add", x, 1)),
    aten.log2: lambda x: apply("div", apply("log", x), math.log(2)),
}
_COMPARISONS: dict[Any, Callable[..., Expr]] = {
    aten.eq: _op("eq"),
    aten.ne: lambda a, b: apply("not", apply("eq", a, b)),
    aten.lt: _op("lt"),
    aten.le: _op("le"),
    aten.gt: lambda a, b: apply("lt", b, a),
    aten.ge: lambda a, b: apply("le", b, a),
}


@_translates(*_ARITHMETIC)
def _arithmetic(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dtype = value(node).dtype
    return _ARITHMETIC[packet(node)](*(lifter.broadcast(x, index, dtype) for x in node.args))


@_translates(*_COMPARISONS)
def _comparison(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    fakes = [hint(x) if isinstance(x, torch.SymInt) else x for x in values(node.args)]
    dtype = torch.result_type(*fakes)
    dtype = torch.int64 if dtype == torch.bool else dtype
    return _COMPARISONS[packet(node)](*(cast(lifter.broadcast(x, index, dtype), dtype) for x in node.args))


@_translates(aten.add, aten.sub)
def _sum(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    a, b, alpha = (lifter.broadcast(named[name], index, value(node).dtype) for name in ("self", "other", "alpha"))
    return _op("add" if packet(node) is aten.add else "sub")(a, _op("mul")(b, alpha))


@_translates(aten.div)
def _quotient(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    divide = {None: _op("div"), "floor": _op("floordiv"), "trunc": _truncated_quotient}[named.get("rounding_mode")]
    return divide(*(lifter.broadcast(x, index, value(node).dtype) for x in node.args))


@_translates(aten.where)
def _where(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dtypes = torch.bool, value(node).dtype, value(node).dtype
    return apply("where", *(lifter.broadcast(x, index, dtype) for x, dtype in zip(node.args, dtypes)))


@_translates(aten.expand, aten.clone, aten.alias, aten.copy, aten._to_copy, prims.convert_element_type)
def _same_entry(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    source = named.get("src", node.args[0])
    old, new = value(source), value(node)
    if old.device != new.device or (new.dtype in _WRAPPING and old.dtype not in (new.dtype, torch.bool)):
        raise Opaque
    return lifter.broadcast(source, index, value(node).dtype)


@_translates(aten.full, aten.scalar_tensor)
def _constant(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    return lifter.number(node.args[-1], value(node).dtype)


@_translates(aten.lift_fresh_copy)
def _literal(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    """``torch.tensor(number)``."""
    if named["self"].op != "get_attr" or not same(value(node).numel(), 1):
        raise Opaque
    with real_tensors():
        return lifter.number(getattr(node.graph.owning_module, named["self"].target).item(), value(node).dtype)


@_translates(prims.iota)
def _iota(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    return apply("add", apply("mul", index[0], lifter.number(named["step"])), lifter.number(named["start"]))


@_translates(aten.permute)
def _permute(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dims = [dim % len(index) for dim in named["dims"]]
    return lifter.at(named["self"], [index[dims.index(dim)] for dim in range(len(dims))])


@_translates(aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def _reshape(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    """Dimensions merge and split in the smallest groups possible, so that the others keep their index."""
    shape = value(named["self"]).shape
    inputs = [dim for dim, size in enumerate(shape) if not same(size, 1)]
    outputs = [(i, size) for i, size in zip(index, value(node).shape) if not same(size, 1)]
    result = [ZERO] * len(shape)
    while inputs and outputs:
        group, (flat, covered) = [inputs.pop(0)], outputs.pop(0)
        while not same(total := math.prod(shape[dim] for dim in group), covered):
            if inputs and nominal(total) < nominal(covered):
                group.append(inputs.pop(0))
            elif outputs:
                i, size = outputs.pop(0)
                flat, covered = apply("add", apply("mul", flat, lifter.number(size)), i), covered * size
            else:
                raise Opaque
        for dim in reversed(group[1:]):
            result[dim], flat = (apply(op, flat, lifter.number(shape[dim])) for op in ("mod", "floordiv"))
        result[group[0]] = flat
    return lifter.at(named["self"], result)


def _with(index: Index, dim: int, entry: Expr) -> Index:
    dim %= len(index)
    return (*index[:dim], entry, *index[dim + 1 :])


@_translates(aten.slice)
def _slice(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dim = named["dim"]
    start = lifter.number(first_entry(named["start"], value(named["self"]).shape[dim]))
    entry = apply("add", apply("mul", index[dim], lifter.number(named["step"])), start)
    return lifter.at(named["self"], _with(index, dim, entry))


@_translates(aten.select)
def _select(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dim = named["dim"] % (len(index) + 1)
    entry = lifter.number(first_entry(named["index"], value(named["self"]).shape[dim]))
    return lifter.at(named["self"], (*index[:dim], entry, *index[dim:]))


@_translates(aten.repeat)
def _repeat(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    sizes = zip(index[::-1], value(named["self"]).shape[::-1], value(node).shape[::-1])
    entries = [i if same(old, new) else apply("mod", i, lifter.number(old)) for i, old, new in sizes]
    return lifter.at(named["self"], entries[::-1])


@_translates(prims.rev)
def _reverse(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    for dim in named["dims"]:
        index = _with(index, dim, apply("sub", lifter.number(value(node).shape[dim] - 1), index[dim]))
    return lifter.at(named["a"], index)


def _overlay(
    lifter: Lifter, top: Node, offsets: dict[int, Size], shape: Sequence[Size], index: Index, below: Expr
) -> Expr:
    """`top`, placed at `offsets` in a tensor of `shape`, over the entry `below`."""
    inside = expr.TRUE
    for dim, offset in offsets.items():
        size = value(top).shape[dim]
        if same(size, 0):
            return below
        if not same(offset, 0):
            inside = apply("and", inside, apply("le", lifter.number(offset), index[dim]))
        if not same(offset + size, shape[dim]):
            inside = apply("and", inside, apply("lt", index[dim], lifter.number(offset + size)))
        index = _with(index, dim, apply("sub", index[dim], lifter.number(offset)))
    return apply("where", inside, cast(lifter.at(top, index), below.dtype), below)


@_translates(aten.slice_scatter)
def _slice_scatter(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dim, shape = named["dim"], value(node).shape
    if named["step"] != 1:
        raise Opaque
    offsets = {dim: first_entry(named["start"], shape[dim])}
    return _overlay(lifter, named["src"], offsets, shape, index, lifter.at(named["self"], index))


@_translates(aten.constant_pad_nd)
def _pad(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    offsets = {-1 - i: left for i, left in enumerate(values(named["pad"])[::2])}
    fill = lifter.number(named["value"], value(node).dtype)
    return _overlay(lifter, named["self"], offsets, value(node).shape, index, fill)


@_translates(aten.cat)
def _cat(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    dim, result, offset = named["dim"], lifter.number(0, value(node).dtype), 0
    for part in named["tensors"]:
        if value(part).ndim == len(index):
            result = _overlay(lifter, part, {dim: offset}, value(node).shape, index, result)
            offset = offset + value(part).shape[dim]
    return result


@_translates(aten.index, aten._unsafe_index)
def _index(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    indices = named["indices"]
    if any(x is not None and value(x).dtype in (torch.bool, torch.uint8) for x in indices):
        raise Opaque
    span, places = index_dims(indices, value(named["self"]).ndim)
    entries = [
        lifter.broadcast(indices[dim], index[span.start : span.stop], torch.int64) if place is None else index[place]
        for dim, place in enumerate(places)
    ]
    return lifter.look_up(named["self"], entries)


@_translates(aten.embedding)
def _embedding(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    if named["padding_idx"] != -1 or named["scale_grad_by_freq"] or named["sparse"]:
        raise Opaque  # these change the gradient
    return lifter.at(named["weight"], (lifter.at(named["indices"], index[:-1]), index[-1]))


@_translates(aten.gather)
def _gather(lifter: Lifter, node: Node, index: Index, named: dict[str, Any]) -> Expr:
    return lifter.at(named["self"], _with(index, named["dim"], lifter.at(named["index"], index)))
