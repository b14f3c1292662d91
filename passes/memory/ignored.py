"""Finds what tells which tokens a head can skip: those whose results are masked out, and whose gradient is zero."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from cp_compile.ir.sizes import same
from cp_compile.passes.memory.logits import SAME_ROWS, Region
from cp_compile.passes.nodes import aten, downstream, is_tensor, packet, prims, tensor_operands, value
from cp_compile.passes.sharding.rules import rule_for

#: A skipped token gets another's results. These ops keep those finite, so that a zero still cancels them.
_TAME: tuple[Any, ...] = (*SAME_ROWS, prims.convert_element_type, aten.neg, aten.abs, aten.log, aten.eq, aten.where)
_TAME += (aten.select, aten.add, aten.sub, aten.mul, aten.div)


class Mask(NamedTuple):
    """`reader` shows a token's result only where `node` is not zero, or if it `is_inverted`, only where it is."""

    node: Node
    reader: Node
    is_inverted: bool = False


def masks_over(results: Sequence[Node], region: Region, backward: Collection[Node]) -> list[Mask] | None:
    """Those through which the `results` of a region's forward pass are seen. None if one is seen without."""
    derived = downstream(results[0].graph, region.wide)

    @functools.cache
    def behind(node: Node) -> list[Mask] | None:
        if not (is_tensor(node) and same(value(node).numel(), region.rows)):
            return None
        found: list[Mask] = []
        for user in node.users:
            if user in region.wide or user in region.exits or not rule_for(user).reads_values:
                continue
            masks = behind(user) if packet(user) in _TAME else None
            if (
                masks is None
                and user not in backward
                and same(value(user).numel() if is_tensor(user) else 0, region.rows)
            ):
                masks = _mask_of(user, derived)
            if masks is None:
                return None
            found += masks
        return found

    everything = list(map(behind, results))
    return None if None in everything else list(dict.fromkeys(x for masks in everything for x in masks or ()))


def _mask_of(reader: Node, derived: Collection[Node]) -> list[Mask] | None:
    given = [x for x in tensor_operands(reader) if x not in derived]
    if packet(reader) is aten.mul and given and value(given[0]).ndim:
        return [Mask(given[0], reader)]
    if packet(reader) is aten.where and len(given) == 2 and given[0] is reader.args[0]:
        return [Mask(given[0], reader, is_inverted=reader.args[2] in derived)]
    return None
