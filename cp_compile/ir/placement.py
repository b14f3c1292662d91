"""How the ranks hold a tensor, as in DTensor: replicated, sharded or partial."""

from typing import NamedTuple, TypeGuard

from cp_compile.ir.layout import Shard
from cp_compile.ir.sizes import as_sympy, same


class Partial(NamedTuple):
    """The value is the sum, product, maximum or minimum of what the ranks hold."""

    op: str


Placement = Shard | Partial | None
#: Every rank holds the full value.
REPLICATED: Placement = None
SUM = Partial("sum")


def is_ordered_shard(placement: Placement) -> TypeGuard[Shard]:
    return isinstance(placement, Shard) and placement.is_ordered


def can_reshard(a: Placement, b: Placement) -> bool:
    """Whether one all-to-all leads from one to the other."""
    if is_ordered_shard(a) and is_ordered_shard(b):
        can_flatten = all(isinstance(as_sympy(x.outer), int) for x in (a, b))
        return a.dim != b.dim or same(a.outer, b.outer) or can_flatten
    return isinstance(a, Shard) and a == b
