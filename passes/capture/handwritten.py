"""Attention written out: a product, anything pointwise, a softmax, dropout and a second product."""

from __future__ import annotations

import math
import string
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cp_compile import ops
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import real_tensors
from cp_compile.ir import expr
from cp_compile.ir.expr import KV, Expr, Q, apply
from cp_compile.ir.sizes import Size, same, same_shape
from cp_compile.passes.aliasing import is_pristine
from cp_compile.passes.builder import Builder
from cp_compile.passes.capture.scores import ScoreLifter, is_traceable, latest
from cp_compile.passes.capture.site import Site, batch_and_head, is_plain
from cp_compile.passes.masks.lifter import Index, Opaque
from cp_compile.passes.nodes import aten, is_tensor, name_of, value

_CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "expand", "_unsafe_view")


class Product(NamedTuple):
    """A batched matrix product in einsum's notation."""

    node: Node
    operands: tuple[Node, Node]
    labels: tuple[str, str]
    result: str

    @staticmethod
    def of(node: Node) -> Product | None:
        name, tensors = name_of(node), list(filter(is_tensor, node.args))
        if name == "einsum":
            tensors = list(node.args[1]) if isinstance(node.args[1], list | tuple) else tensors
            equation = node.args[0].replace(" ", "") if isinstance(node.args[0], str) else ""
        elif name in ("matmul", "__matmul__", "bmm", "mm", "baddbmm") and "out" not in node.kwargs:
            tensors += [node.kwargs[key] for key in ("batch1", "batch2", "other", "mat2") if key in node.kwargs]
            tensors, equation = tensors[-2:], "...mk,...kn->...mn"
        else:
            return None
        if len(tensors) != 2 or "->" not in equation or not is_plain(node, *tensors):
            return None
        spare = "".join(x for x in string.ascii_letters if x not in equation)
        terms = equation.replace("->", ",").split(",")
        ranks = [value(x).ndim - len(term.replace("...", "")) for x, term in zip((*tensors, node), terms)]
        a, b, result = (term.replace("...", spare[:rank][::-1]) for term, rank in zip(terms, ranks))
        summed = set(a + b) - set(result)
        if (
            min(ranks) < 0
            or len(summed) != 1
            or not summed <= set(a) & set(b)
            or any(len(set(x)) < len(x) for x in (a, b))
        ):
            return None
        return Product(node, (tensors[0], tensors[1]), (a, b), result)

    @property
    def summed(self) -> str:
        return next(x for x in self.labels[0] if x not in self.result)

    def size(self, labels: str) -> list[Size]:
        return [value(self.node).shape[self.result.index(x)] for x in labels]


class Weights(NamedTuple):
    """What lies between the softmax and the second product."""

    softmax: Node
    chain: list[Node]
    dropout: Any
    has_sink: bool


def _argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _is_last_dim(node: Node, dim: Any) -> bool:
    return dim in (-1, value(node.args[0]).ndim - 1, [-1], (-1,))


def _weights(node: Node) -> Weights | None:
    chain, dropout, has_sink = [], 0.0, False
    while node.args and is_tensor(source := node.args[0]) and is_pristine(node):
        name, old, new = name_of(node), value(source), value(node)
        chain.append(node)
        if old.requires_grad != new.requires_grad:
            break
        if name in ("softmax", "_softmax", "special_softmax", "_safe_softmax"):
            is_last = _is_last_dim(node, _argument(node, 1, "dim"))
            return Weights(node, chain, dropout, has_sink) if is_last and new.ndim > 1 else None
        if name == "dropout" and not dropout:
            training = _argument(node, 2, "training", node.kwargs.get("train", True))
            dropout = _argument(node, 1, "p", 0.5) if training else 0.0
        elif name == "getitem" and not has_sink and _drops_last_column(node):
            has_sink = True
        elif not (name in (*_CONVERSIONS, *_RESHAPES) and new.is_floating_point() and _same_rows(old, new)):
            break
        node = source
    return None


def _same_rows(a: torch.Tensor, b: torch.Tensor) -> bool:
    return same_shape(a.shape[-2:], b.shape[-2:]) and same(a.numel(), b.numel()) and a.device == b.device


def _drops_last_column(node: Node) -> bool:
    old, new, key = value(node.args[0]), value(node), node.args[1]
    last = key[-1] if isinstance(key, tuple) else None
    return isinstance(last, slice) and not last.start and same_shape([*new.shape[:-1], new.shape[-1] + 1], old.shape)


def _logits(softmax: Node) -> tuple[Node, Node]:
    """The softmax's input and its reader, past a subtraction of the row's maximum, which changes nothing."""
    node = latest(softmax.args[0], softmax)
    if (
        name_of(node) in ("sub", "isub", "sub_")
        and len(node.args) == 2
        and not node.kwargs
        and is_tensor(peak := node.args[1])
    ):
        while name_of(peak) in ("detach", "values", "getitem", "unsqueeze"):
            peak = peak.args[0]
        is_row = same_shape(value(node.args[1]).shape, [*value(node).shape[:-1], 1])
        if name_of(peak) in ("max", "amax") and is_row and _is_last_dim(peak, _argument(peak, 1, "dim")):
            return node.args[0], node
    return softmax.args[0], softmax


def _score_product(node: Node, visited: set[Node]) -> Product | None:
    """The first product that `node` is a pointwise function of."""
    if node in visited:
        return None
    visited.add(node)
    found = Product.of(node)
    if name_of(node) not in ("linear", "softmax") and not found:
        for source in node.all_input_nodes:
            if is_tensor(source) and _same_rows(value(source), value(node)):
                found = found or _score_product(latest(source, node), visited)
    return found


def _between(first: Node, last: Node) -> set[Node]:
    """The nodes up to `last` that hold a function of `first` with the same rows."""
    found, node = {first}, first
    while node is not last:
        node = node.next
        if is_tensor(node) and _same_rows(value(node), value(first)) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _is_read_elsewhere(chain: list[Node], product: Node) -> bool:
    """Whether the weights reach the graph's output other than through the product."""
    seen, pending = {product}, list(chain)
    while pending:
        node = pending.pop()
        if node.op == "output":
            return True
        pending += [user for user in node.users if user not in seen and value(user) is not None and not _is_size(user)]
        pending += [user for user in node.users if user.op == "output"]
        seen.update(node.users)
    return False


def _is_size(node: Node) -> bool:
    return name_of(node) in ("size", "shape", "sym_size")


def _arranged(build: Builder, x: Node, labels: str, wanted: str) -> Node:
    """`x` with its dimensions in the order `wanted`, and size 1 for those it lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    x = x if order == sorted(order) else build(aten.permute.default, x, order)
    sizes = iter(value(x).shape)
    return build.reshape(x, [next(sizes) if label in labels else 1 for label in wanted])


def capture(site: Site) -> bool:
    second = Product.of(site.node)
    if not second or name_of(site.node) == "baddbmm":
        return False
    for side in (0, 1):
        weights, labels = _weights(second.operands[side]), second.labels[side]
        if weights and labels[-1] == second.summed and labels[-2] not in second.labels[1 - side]:
            return _capture(site, second, side, weights)
    return False


def _capture(site: Site, second: Product, side: int, weights: Weights) -> bool:
    logits, reader = _logits(weights.softmax)
    sink = None
    if weights.has_sink:
        while name_of(logits) in _CONVERSIONS and is_pristine(logits) and value(logits).dtype.itemsize >= 4:
            logits = logits.args[0]  # scores stay in float32 in any case
        reader, parts = logits, logits.args[0] if name_of(logits) in ("cat", "concat") else ()
        if not isinstance(parts, list | tuple) or len(parts) != 2 or not is_pristine(logits):
            return False
        logits, sink = parts[0], parts[1]
        if not same_shape(value(sink).shape, [*value(logits).shape[:-1], 1]):
            return False
    first = _score_product(latest(logits, reader), set())
    if not first or len(first.result) < 2:
        return False
    rows, columns = first.result[-2], first.result[-1]
    q_side = int(rows not in first.labels[0])
    sides = [(first, q_side, rows), (first, 1 - q_side, columns), (second, 1 - side, second.summed)]
    if rows in first.labels[1 - q_side] or columns in first.labels[q_side]:
        return False
    try:
        if _is_read_elsewhere(weights.chain, second.node):
            raise Opaque
        out = _fused(site, sides, second.labels[side], (logits, reader), weights.dropout, sink)
    except Opaque:
        return _name_axes(site, sides)
    site.replace(second.node, out)
    return True


def _name_axes(site: Site, sides: list[tuple[Product, int, str]]) -> bool:
    """Leave the program as it is, to be sharded by rows like any other ops."""
    for product, side, label in sides if site.job.group.size > 1 else ():
        operand = product.operands[side]
        with site.build.before(product.node):
            named = site.build(ops.sequence_axis, operand, product.labels[side].index(label))
        product.node.replace_input_with(operand, named)
    return True


def _fused(
    site: Site,
    sides: list[tuple[Product, int, str]],
    weight_labels: str,
    logits: tuple[Node, Node],
    dropout: Any,
    sink: Node | None,
) -> Node:
    build, first, second = site.build, sides[0][0], sides[2][0]
    lead = value(logits[0]).shape[:-2]
    lifter = ScoreLifter(build, torch.promote_types(value(first.node).dtype, value(second.node).dtype))
    lifter.known[first.node] = lambda index: _raw_score(lifter, first, index, lead)
    lifter.required = _between(first.node, logits[1])
    carries_gradient = value(first.node).requires_grad
    if not is_traceable(first.node) or any(value(x).requires_grad < carries_gradient for x in lifter.required):
        raise Opaque
    score = lifter.operand(*logits, lifter.within(logits[0], (*batch_and_head(lifter, lead), Q, KV)))

    width = "".join(x for x in second.result if x not in weight_labels)
    if len(width) != 1 or not same(math.prod(second.size(weight_labels[:-2])), math.prod(lead)):
        raise Opaque
    tensors = []
    for (product, side, tokens), last in zip(sides, (first.summed, first.summed, width)):
        batch = first.result[:-2] if product is first else weight_labels[:-2]
        x = _arranged(
            build, lifter.as_read(product.operands[side], product.node), product.labels[side], batch + tokens + last
        )
        if not same_shape(product.size(batch), lead):
            shape = value(x).shape[-2:]
            x = build.reshape(build(aten.expand.default, x, [*product.size(batch), *shape]), [*lead, *shape])
        tensors.append(x)
    out, lse = site.attend(tensors, lead, lifter, expr.cast(score, lifter.score.dtype), 1.0, dropout)
    if sink is not None:  # the sink takes its share of the weight, and has no value
        gap = build(aten.sub.Tensor, build(aten.unsqueeze.default, lse, -1), lifter.as_read(sink, logits[1]))
        out = build(aten.mul.Tensor, out, build(aten.sigmoid.default, gap))
    labels = weight_labels[:-1] + width
    return _arranged(build, build.reshape(out, second.size(labels)), labels, second.result)


def _raw_score(lifter: ScoreLifter, product: Product, index: Index, lead: list[Size]) -> Expr:
    """The product's entry, provided that the ops after it kept each entry in its place."""
    flat = expr.const(0)
    for entry, size in zip(index[:-2], value(product.node).shape):
        flat = apply("add", apply("mul", flat, lifter.number(size)), entry)
    flat, tensors, sizes = lifter.collect(flat)
    if tensors or index[-2:] != lifter.within(product.node, (*index[:-2], Q, KV))[-2:] or flat.variables - {"b", "h"}:
        raise Opaque
    with real_tensors():
        batch, heads = (math.prod(map(hint, part)) for part in (lead[:1], lead[1:]))
        grid = {"b": torch.arange(batch)[:, None], "h": torch.arange(heads)}
        found = expr.Values(grid, (), list(map(hint, sizes)))(flat)
        if not bool((found == grid["b"] * heads + grid["h"]).all()):
            raise Opaque
    node, score = product.node, expr.cast(lifter.score, expr.widen(value(product.node).dtype))
    if name_of(node) != "baddbmm":
        return score
    alpha, beta = (lifter.number(node.kwargs.get(name, 1), score.dtype) for name in ("alpha", "beta"))
    bias = node.args[0]
    if beta.op == "const" and beta.value == 0:
        return apply("mul", score, alpha)
    entry = lifter.operand(bias, node, lifter.within(bias, index[3 - value(bias).ndim :]))
    return apply("add", apply("mul", score, alpha), apply("mul", expr.cast(entry, score.dtype), beta))
