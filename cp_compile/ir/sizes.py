"""Compares sizes that may be symbolic, without adding guards."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cp_compile.compat.sizes import hint

#: An int at run time; an int or a SymInt while compiling.
type Size = Any
NOMINAL_LENGTH = 4096


def as_sympy(size: Size) -> Any:
    """`size` as an int or a sympy expression, which can be compared and hashed without a guard."""
    if isinstance(size, torch.SymInt):
        size = size.node.expr
        return int(size) if size.is_number else size
    return size


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal at every length that the graph serves, by their formulas or by its guards."""
    if as_sympy(a) == as_sympy(b):
        return True
    is_symbolic = isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt)
    return is_symbolic and hint(a) == hint(b) and statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """``a / b`` if it is an integer at every length."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    ratio = sympy.sympify(as_sympy(a)) / as_sympy(b)
    if ratio.is_integer or sympy.cancel(ratio).is_integer:
        return int(ratio) if ratio.is_number else a // b
    if same(a, b):
        return 1
    return a // b if same(a % b, 0) else None


def nominal(size: Size) -> int:
    """A size for choosing between plans, with a typical length in the place of each symbol.

    The length at hand would not do: a rank that compiled at another one would choose otherwise.
    """
    found = as_sympy(size)
    return (
        found
        if isinstance(found, int)
        else int(found.xreplace(dict.fromkeys(found.free_symbols, sympy.Integer(NOMINAL_LENGTH))))
    )


def dim_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda dim: -hint(x.stride(dim)))


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def inverse_order(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return [order.index(dim) for dim in range(len(order))]


def unexpanded(x: Tensor) -> Tensor:
    """A view with size 1 along each dimension that `x` broadcasts."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def in_units(count: float) -> str:
    """Of bytes."""
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
