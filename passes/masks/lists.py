"""Finds masks that are made by scattering a list of keys for each query, and gives attention the lists instead."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.attention import masking
from cp_compile.ir import expr
from cp_compile.ir.expr import FALSE, KV, TRUE, B, Expr, H, Q, apply
from cp_compile.ir.sizes import Size, same, same_shape
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import attention_calls
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.masks.lifter import ZERO
from cp_compile.passes.nodes import arguments, aten, packet, value, values, view_source


class _Scatter(NamedTuple):
    """``full(fill).scatter(-1, index, written)``, as a score function reads it. Its column 0 is key `offset`."""

    load: Expr
    index: Node
    fill: Expr
    written: Expr
    offset: Expr

    def in_range(self, score: Expr, entry: Expr) -> Expr:
        """`score` for the keys from `offset` on, where the scatter gives `entry`."""
        return _with(score, {self.load: entry} | self._range(TRUE))

    def is_read_out_of_range(self, score: Expr) -> bool:
        return self.offset is not ZERO and self.load in expr.loads(_with(score, self._range(FALSE)))

    def _range(self, is_inside: Expr) -> dict[Expr, Expr]:
        return {apply("le", self.offset, KV): is_inside, apply("lt", KV, self.offset): apply("not", is_inside)}


def _with(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return expr.rewrite(root, lambda node, _: replacements.get(node))


def list_keys(graph: Graph, job: Job) -> None:
    for forward, backwards in attention_calls(graph):
        named = arguments(forward)
        spec = Spec.from_text(named["spec"])
        is_long = job.sharding.is_long(value(named["q"]).shape[2])
        if not is_long or spec.dropout or any(arguments(node)["wanted"] for node in backwards):
            continue
        scatters = filter(None, (_scatter(load, named) for load in expr.loads(spec.score)))
        if found := next((x for x in scatters if _is_a_list(x, spec.score, named)), None):
            with Builder(graph).before(forward) as build:
                changes = _listed(build, found, spec, named)
            for node in (forward, *backwards):
                node.args, node.kwargs = tuple((arguments(node) | changes).values()), {}
    graph.eliminate_dead_code()


def _constant(x: Node | float, like: Expr) -> Expr | None:
    if isinstance(x, Node):
        x = view_source(x).args[1] if packet(view_source(x)) is aten.full else x
    return expr.const(x, like.dtype) if isinstance(x, bool | int | float) else None


def _scatter(load: Expr, named: dict[str, Node]) -> _Scatter | None:
    node = named["operands"][load.value]
    if node.target not in (aten.scatter.value, aten.scatter.src) or len(load.args) < 2:
        return None
    (base, dim, index, source), (*lead, row, column) = node.args, load.args
    is_shifted = column.op == "sub" and column.args[0] is KV
    if not (is_shifted or column is KV):
        return None
    offset = column.args[1] if is_shifted else ZERO
    fill, written = _constant(base, load), _constant(source, load)
    is_by_row = dim in (-1, len(lead) + 1) and same_shape(value(index).shape[:-1], value(node).shape[:-1])
    is_whole = row is Q and same(value(index).shape[-2], value(named["q"]).shape[2])
    if not (is_by_row and is_whole and fill and written and offset.op in ("const", "scalar")):
        return None
    return _Scatter(load, index, fill, written, offset) if _batch_and_groups(load, index, named) else None


def _batch_and_groups(load: Expr, index: Node, named: dict[str, Node]) -> tuple[Size, Size] | None:
    """How many rows, and how many groups of neighbouring heads, have lists of their own."""
    batch, heads = value(named["q"]).shape[:2]
    sizes = {i: size for i, size in zip(load.args[:-2], value(index).shape) if not same(size, 1)}
    rows = sizes.pop(B) if next(iter(sizes), None) is B else 1
    groups = next(iter(sizes.values()), 1)
    if not isinstance(heads // groups, int) or not (same(rows, 1) or same(rows, batch)):
        return None
    by_group = H if same(groups, heads) else apply("floordiv", H, heads // groups)
    return (rows, groups) if set(sizes) <= {by_group} else None


def _is_a_list(found: _Scatter, score: Expr, named: dict[str, Node]) -> bool:
    """Whether the listed keys are hidden without it, and the two parts can be merged by their lse."""
    if found.is_read_out_of_range(score) or sum(load.value == found.load.value for load in expr.loads(score)) > 1:
        return False
    if masking.split(found.in_range(score, found.fill)).visible is not FALSE:
        return False
    of_listed = found.in_range(score, found.written)
    squares = [named["operands"][load.value] for load in expr.loads(of_listed) if expr.is_square(load)]
    if any(view_source(x).op != "placeholder" for x in squares):
        return False  # the graph builds a square in any case
    listed, rest = masking.split(of_listed), masking.split(_with(score, {found.load: found.fill}))
    # The lse of a row that is soft-masked throughout is too large to merge.
    must_be_visible = listed.allowed if rest.allowed is rest.visible else TRUE
    if rest.allowed is not FALSE and listed.visible is not must_be_visible:
        return False
    return not guard_or_false(value(named["k"]).shape[2] <= value(found.index).shape[-1])


def _listed(build: Builder, found: _Scatter, spec: Spec, named: dict[str, Node]) -> dict[str, object]:
    """The op's new arguments."""
    shape = *(_batch_and_groups(found.load, found.index, named) or ()), *value(found.index).shape[-2:]
    offset = found.offset.value if found.offset.op == "const" else values(named["scalars"])[found.offset.value]
    index = _as_set(build, build.reshape(found.index, shape), offset, value(named["k"]).shape[2])
    operands, rest = list(named["operands"]), _with(spec.score, {found.load: found.fill})
    parts, hidden = masking.split(rest), expr.const(-math.inf, rest.dtype)
    operands[found.load.value] = build.full([1], 0, value(index))  # which keeps the others' numbers
    if parts.allowed is FALSE:
        rest = hidden
    elif parts.allowed is not parts.visible:  # a soft mask counts only for a query whose list is empty
        has_keys = build(aten.ge.Scalar, build(aten.amax.default, index, [3]), 0)
        by_group = apply("floordiv", H, int(value(named["q"]).shape[1] // shape[1]))
        place = [ZERO if same(size, 1) else i for size, i in zip(shape, (B, by_group, Q))]
        operands[found.load.value] = has_keys
        is_outweighed = apply("and", expr.load(found.load.value, place, torch.bool), apply("not", parts.visible))
        rest = apply("where", is_outweighed, hidden, rest)
    spec = dataclasses.replace(spec, score=rest, listed=found.in_range(spec.score, found.written))
    return {"operands": [*operands, index], "spec": spec.to_text()}


def _as_set(build: Builder, index: Node, offset: Size, keys: Size) -> Node:
    """The keys' numbers, with -1 for each that is out of range or is listed again."""
    index = build.item(build(aten.sort.default, build.cast(build(aten.add.Tensor, index, offset), torch.int32)), 0)
    earlier = build(aten.constant_pad_nd.default, build(aten.slice.Tensor, index, 3, 0, -1), [1, 0], -1)
    counts = build(aten.bitwise_and.Tensor, build(aten.ne.Tensor, index, earlier), build(aten.lt.Scalar, index, keys))
    return build(aten.where.self, counts, index, build.full([], -1, value(index)))
