"""Finds a language model's head, and the values after it that are as wide as its vocabulary."""

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

from cp_compile.ir.sizes import as_sympy, same
from cp_compile.passes.nodes import RESHAPES, aten, is_tensor, packet, prims, tensor_operands, value

#: Logits are chunked from this width on, if a rank would hold this many of them or the length is symbolic.
NARROWEST, FEWEST = 8192, 1 << 24
PRODUCTS = (aten.mm, aten.addmm)
SAME_ROWS = (*RESHAPES, aten.alias, aten.clone, aten.detach)
FILLS = (aten.full, aten.expand)
BY_INDEX = (aten.gather, aten.scatter, aten.scatter_add)
REDUCTIONS = (aten.sum, aten.amax, aten.amin, aten.argmax, aten.argmin)


def is_head(node: Node, ranks: int, may_grow: bool = False) -> bool:
    """Whether it is a linear layer whose result is worth chunking, once `ranks` have divided its rows.

    The node may be Dynamo's or ATen's. Rows that `may_grow` count as symbolic ones.
    """
    if node.target is F.linear and not node.kwargs:
        hidden = node.args[0]
    elif packet(node) in PRODUCTS:
        hidden = node.args[-2]
    else:
        return False
    *lead, inner = value(hidden).shape
    rows, inner, width = map(
        as_sympy, (math.prod(lead) // ranks, inner, value(node).shape[-1] if value(node).ndim else 0)
    )
    if not (lead and isinstance(inner, int) and isinstance(width, int)) or width < max(NARROWEST, 2 * inner):
        return False
    return may_grow or not isinstance(rows, int) or rows * width >= FEWEST


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pure or packet(node) is prims.convert_element_type


def transposed(node: Node) -> Node | None:
    is_transposition = packet(node) is aten.permute and [dim % 2 for dim in node.args[1]] == [1, 0]
    return node.args[0] if is_transposition and value(node).ndim == 2 else None


class Region:
    """The values that follow from one product and have its shape, up to a reshaping of the rows.

    Each exit reads one and gives something narrow. The region grows by ops, never by sizes alone.
    """

    def __init__(self, seed: Node) -> None:
        self.rows, self.width = value(seed).shape
        self.inner = value(seed.args[-1]).shape[0]
        self.wide, pending = {seed}, [seed]
        for node in pending:
            sources = [] if packet(node) in PRODUCTS else tensor_operands(node)
            users = [user for user in node.users if packet(user) not in PRODUCTS]
            found = [x for x in dict.fromkeys((*sources, *users)) if x not in self.wide and self._is_wide(x)]
            self.wide.update(found)
            pending += found
        readers = {user for node in self.wide for user in node.users} - self.wide
        self.exits = sorted({x for user in readers for x in (user.users if transposed(user) else [user])})

    def _is_wide(self, node: Node) -> bool:
        if not is_tensor(node) or value(node).ndim < 2 or node.target is aten.view.dtype:
            return False
        *lead, last = value(node).shape
        is_known = is_pointwise(node) or packet(node) in (*PRODUCTS, *SAME_ROWS, *FILLS, *BY_INDEX[1:])
        return is_known and same(last, self.width) and same(math.prod(lead), self.rows)
