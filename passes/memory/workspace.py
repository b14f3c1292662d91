"""How attention keeps within a memory budget, and what it holds beside its operands and results."""

import dataclasses

import sympy
from torch.fx import Node

from cp_compile.attention import ops as attention_ops
from cp_compile.attention.schedule import team_size
from cp_compile.ir.sizes import as_sympy, nominal
from cp_compile.ir.spec import Spec
from cp_compile.passes.nodes import arguments, value

#: Of heads. A group is cut out of one K/V head only to reach the fewest, since that head then travels again.
_FEWEST_GROUPS, _MOST_GROUPS = 4, 8


def budgeted_spec(node: Node, ranks: int, is_tiled: bool) -> Spec:
    """A tiled plan takes the heads in groups, and by default on the ring, which holds the least."""
    named = arguments(node)
    spec, (heads, kv_heads) = Spec.from_text(named["spec"]), (as_sympy(value(named[x]).shape[1]) for x in "qk")
    if not (is_tiled and isinstance(heads, int) and isinstance(kv_heads, int)):
        return dataclasses.replace(spec, head_groups=1)
    strategy = "ring" if spec.strategy == "auto" else spec.strategy
    most = heads // team_size(strategy, ranks, spec.machine.ranks_per_node)
    counts = [n for n in range(1, most + 1) if heads % n == 0 and max(n, kv_heads) % min(n, kv_heads) == 0]
    enough = min(max(kv_heads, _FEWEST_GROUPS), _MOST_GROUPS)
    groups = next((n for n in counts if n >= enough), max(counts, default=1))
    return dataclasses.replace(spec, strategy=strategy, head_groups=groups)


def attention_workspace(node: Node, q: sympy.Expr, kv: sympy.Expr, ranks: int, is_tiled: bool) -> sympy.Expr:
    """Given the bytes of the rank's queries, and of its keys and values. Of two strategies, the worse counts."""
    spec, kv_heads = budgeted_spec(node, ranks, is_tiled), nominal(value(arguments(node)["k"]).shape[1])
    groups, is_backward = spec.head_groups or 1, node.target is attention_ops.attention_backward
    totals = []
    for strategy in ("ring", "all_to_all") if spec.strategy == "auto" else (spec.strategy,):
        team = team_size(strategy, ranks, spec.machine.ranks_per_node)
        by_q, by_kv = _copies(strategy, ranks, team, is_backward)
        if groups > 1:  # a group's own results, and the next group's first message at both ends
            by_q, by_kv = by_q + 1 + 2 * (team > 1) * (1 + 2 * is_backward), by_kv + is_backward + 2 * (ranks > 1)
        kv_share = max(1 / groups, team / kv_heads)
        totals.append(sympy.Rational(by_q / groups) * q + sympy.Rational(by_kv * kv_share) * kv)
    return sympy.Max(*totals, evaluate=False)


def _copies(strategy: str, ranks: int, team: int, is_backward: bool) -> tuple[float, float]:
    """How many times its queries, and its keys and values, a rank holds in messages and in results that await merging.

    The factors are fitted to the resident memory of 1 to 8 CPU ranks under a causal mask.
    """
    rounds = ranks // team
    by_q = min(6, max(1.5, rounds - 2))
    by_kv: float = (rounds - 1) * (3 if is_backward else 1)
    if strategy != "all_gather":
        by_kv = min(by_kv, 7 if is_backward else 2.5)
    if team > 1:
        by_q, by_kv = by_q + (4.5 if is_backward else 2), by_kv + (2 if is_backward else 1)
    return by_q, by_kv
