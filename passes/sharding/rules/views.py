"""The rules of permutations and reshapes, through which the sequence may merge with other dimensions."""

import dataclasses
import math
from typing import Any

from torch.fx import Node

from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.sizes import Size, as_sympy, exact_quotient, same
from cp_compile.passes.nodes import RESHAPES, aten, value
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.factors import Factors, dims_of, factors
from cp_compile.passes.sharding.rule import Offer, declare, rule


@factors(aten.permute, summands=1, only_moves=True)
def _permute(node: Node, named: dict[str, Any]) -> Factors:
    labels = dims_of(node)
    return Factors([labels], [[labels[dim] for dim in named["dims"]]])


@factors(aten.view.dtype, aten.view_as_real, aten.view_as_complex)
def _reinterpret(node: Node, named: dict[str, Any]) -> Factors:
    old, new = value(named["self"]).shape, value(node).shape
    labels = [dim if same(a, b) else None for dim, (a, b) in enumerate(zip(old, new))] + [None]
    return Factors([labels[: len(old)]], [labels[: len(new)]])


@rule(*RESHAPES, summands=1, only_moves=True)
def _reshape(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """The sequence keeps its place in the flat order.

    Merged with later dimensions, its tokens grow. Split in two, as into rows and columns, it is sharded
    by whole rows, and the layout is first aligned with those if need be.
    """
    old, new = value(node.args[0]).shape, value(node).shape
    known, other = (new, old) if offer.is_result else (old, new)
    shard = offer.shard
    if any(same(size, 0) for size in known) or not other:
        return None
    # The shard's own factors, in the place of any other formula for the same size.
    other = [shard.outer * shard.layout.length if same(size, known[shard.dim]) else size for size in other]
    before, after = math.prod(known[: shard.dim]) * shard.outer, math.prod(known[shard.dim + 1 :])
    dim, outer = 0, before
    while dim + 1 < len(other) and (rest := exact_quotient(outer, other[dim])) is not None:
        dim, outer = dim + 1, rest
    length, their_after = exact_quotient(other[dim], outer), math.prod(other[dim + 1 :])
    if length is None:
        return None
    if (growth := exact_quotient(after, their_after)) is not None:
        layout: Layout | None = shard.layout.scaled(growth)
    elif (row := exact_quotient(their_after, after)) is not None:
        if period := _period(shard, row):  # a flattened batch, whose rows are all sharded alike
            folded = _reshape(node, offer._replace(shard=Shard(shard.dim, period, length)), sharding)
            held: Any = {"results" if offer.is_result else "operands": [shard]}
            return folded and dataclasses.replace(folded, **held)
        layout = _by_rows(shard.layout, row, length, sharding)
        shard = Shard(shard.dim, layout.scaled(row), shard.outer) if layout else shard
    else:
        return None
    if layout is None:
        return None
    is_untouched = layout == shard.layout and same(outer, shard.outer)
    counterpart = shard.at(dim) if is_untouched else Shard(dim, layout, outer)
    source, result = (counterpart, shard) if offer.is_result else (shard, counterpart)
    shape = result.shape(new, sharding.group.rank)
    return OpStrategy([source], [result], lambda build, xs: build.reshape(xs[0], shape))


def _period(shard: Shard, row: Size) -> Layout | None:
    """The layout of each `row` entries of a plain shard, if it repeats."""
    length, row = as_sympy(shard.layout.length), as_sympy(row)
    if not (shard.is_plain and isinstance(length, int) and isinstance(row, int) and 1 < row < length):
        return None
    first = shard.layout.cut(0, row)
    return first if len(first.owners) > 1 and Layout.join([first] * (length // row)) == shard.layout else None


def _by_rows(layout: Layout, row: Size, rows: Size, sharding: Sharding) -> Layout | None:
    for known in sharding.layouts:
        if same(known.length, rows) and known.scaled(row) == layout:
            return known
    stops = [exact_quotient(stop, row) for stop in layout.stops]
    return sharding.spread(rows) if any(stop is None for stop in stops) else Layout(layout.owners, tuple(stops))


declare(aten.view.dtype, only_moves=True)
