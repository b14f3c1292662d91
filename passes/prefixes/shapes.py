"""Between a tensor with any axes of rows and tokens, and a matrix with a row for each token."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from cp_compile.ir.sizes import Size, inverse_order, nominal
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import aten, value
from cp_compile.passes.prefixes.axes import Axes

#: The kind of a factor that is neither the rows (0) nor the tokens (1).
_OTHER = 2


def _factored(shape: Sequence[Size], axes: Axes, rows: Size, length: Size) -> list[list[tuple[Size, int]]]:
    """Each dimension's factors from the outermost, each with its kind."""
    found: list[list[tuple[Size, int]]] = [[(size, _OTHER)] for size in shape]
    present = [(axis, kind) for kind, axis in enumerate(axes[:2]) if axis]
    for axis, kind in present:
        found[axis.dim] = [(axis.outer, _OTHER), ((rows, length)[kind], kind), (axis.inner, _OTHER)]
    if len(present) == 2 and present[0][0].dim == present[1][0].dim:
        (first, a), (second, b) = sorted(present, key=lambda each: nominal(each[0].outer))
        sizes = [shape[first.dim] // (axis.outer * axis.inner) for axis in (first, second)]
        between = second.outer // (first.outer * sizes[0])
        found[first.dim] = [(first.outer, _OTHER), ((rows, length)[a], a), (between, _OTHER), ((rows, length)[b], b)]
        found[first.dim].append((second.inner, _OTHER))
    return found


def resized(fake: Tensor, axes: Axes, rows: Size, length: Size) -> list[Size]:
    """The shape of `fake` with so many rows and tokens."""
    return [math.prod(size for size, _ in factors) for factors in _factored(fake.shape, axes, rows, length)]


def _layout(fake: Tensor, axes: Axes, rows: Size, length: Size) -> tuple[list[Size], list[int]]:
    """The factors of all dimensions, and the permutation that puts the rows and the tokens first."""
    factors = [
        x for each in _factored(fake.shape, axes, rows, length) for x in each if x[1] != _OTHER or nominal(x[0]) != 1
    ]
    order = sorted(range(len(factors)), key=lambda i: factors[i][1])
    return [size for size, _ in factors], order


def by_token(build: Builder, x: Node, axes: Axes, rows: Size, length: Size, like: Tensor | None = None) -> Node:
    """``(rows * length, rest)``. If `x` is packed, then the `axes` are those of the unpacked `like`."""
    sizes, order = _layout(value(x) if like is None else like, axes, rows, length)
    moved = build(aten.permute.default, build.reshape(x, sizes), order)
    count = bool(axes.batch) + 1
    return build.reshape(moved, [math.prod(sizes[i] for i in part) for part in (order[:count], order[count:])])


def restored(build: Builder, matrix: Node, like: Tensor, axes: Axes, rows: Size, length: Size) -> Node:
    """The inverse of `by_token`."""
    sizes, order = _layout(like, axes, rows, length)
    moved = build.reshape(matrix, [sizes[i] for i in order])
    factored = build(aten.permute.default, moved, inverse_order(order))
    return build.reshape(factored, resized(like, axes, rows, length))
