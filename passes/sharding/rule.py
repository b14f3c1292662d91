"""What a sharding rule is, and the table of them. Propagation knows an op only by its rule."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from cp_compile.ir.layout import Shard
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding


class RuleError(ValueError):
    """A user's rule does not fit its op. Any other error in a rule only means that it does not apply."""


class Offer(NamedTuple):
    """The question put to a rule: can the node run with this operand, or this result, so sharded?"""

    shard: Shard
    slot: int
    is_result: bool = False


Follow = Callable[[Node, Offer, Sharding], OpStrategy | None]
Choose = Callable[[Node, Sharding], OpStrategy | None]


@dataclass(frozen=True)
class Rule:
    """With the defaults, an op runs replicated, and gathering an activation for it is a fallback."""

    #: Answers an `Offer`.
    follow: Follow | None = None
    #: Names a sequence with no offer, as attention does. It is asked once, when its operands have been visited.
    seed: Choose | None = None
    #: Is asked once all else has settled, and may replace the strategy that the node has.
    revise: Choose | None = None
    #: Its sharded result is never computed again in another placement, and it may gather one side of a product.
    is_costly: bool = False
    #: Given this many partial sums, and otherwise only scalars, its result is a partial sum. 0 if it is not linear.
    summands: int = 0
    #: It only rearranges or casts its operand.
    only_moves: bool = False
    reads_values: bool = True
    #: Its kernel may refuse an empty tensor, so every rank must have a part.
    needs_entries: bool = False
    #: The caller gets to see its operand, so that has to be gathered in any case.
    exposes_operand: bool = False


#: By overload, by packet of overloads, or by name for an op that may not be loaded.
RULES: dict[Any, Rule] = {}


def declare(*ops: Any, **fields: Any) -> None:
    """Set fields of these ops' rules."""
    for op in ops:
        RULES[op] = dataclasses.replace(RULES.get(op, Rule()), **fields)


def rule(*ops: Any, **fields: Any) -> Callable[[Follow], Follow]:
    """Decorates the function that answers offers for `ops`."""

    def register(follow: Follow) -> Follow:
        declare(*ops, follow=follow, **fields)
        return follow

    return register


def answer(rule: Rule, node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    """A rule that fails counts as no rule. Rules see global values, so it fails on all ranks."""
    if rule.needs_entries and sharding.has_empty_shard(offer.shard.layout):
        return None
    try:
        return rule.follow(node, offer, sharding) if rule.follow else None
    except RuleError:
        raise
    except Exception:  # such as a slice at a computed index
        logging.getLogger("cp_compile.passes").debug("the rule for %s failed", node.format_node(), exc_info=True)
        return None
