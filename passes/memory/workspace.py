"""How attention keeps within a memory budget, and what it holds beside its operands and results."""

import sympy
from torch.fx import Node

from cp_compile.ir.sizes import as_sympy
from cp_compile.ir.spec import Spec
from cp_compile.passes.nodes import arguments, value

#: With more groups of heads, the workspace would be small beside the layer's other tensors anyway.
_ENOUGH_GROUPS = 4


def head_groups(node: Node, ranks: int) -> int:
    """Into how many like groups a tiled plan cuts the heads. A strategy that deals out heads needs one for each rank."""
    named = arguments(node)
    spec, (heads, kv_heads) = Spec.from_text(named["spec"]), (as_sympy(value(named[x]).shape[1]) for x in "qk")
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        return 1
    team = {"all_to_all": ranks, "hybrid": min(ranks, spec.machine.ranks_per_node)}.get(spec.strategy, 1)
    counts = [n for n in range(1, heads // team + 1) if heads % n == 0 and max(n, kv_heads) % min(n, kv_heads) == 0]
    return next((n for n in counts if n >= _ENOUGH_GROUPS), max(counts, default=1))


def attention_workspace(
    node: Node, q: sympy.Expr, kv: sympy.Expr, is_backward: bool, splits_heads: bool, ranks: int
) -> sympy.Expr:
    groups = head_groups(node, ranks) if splits_heads else 1
    return (2 + is_backward) * (q + kv) / groups
