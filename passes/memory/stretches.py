"""Finds the stretches of token-wise ops, and the few values from which the backward pass can compute them again."""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from cp_compile import ops
from cp_compile.compat.tensors import OpOverload, library_of
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import SUM
from cp_compile.ir.sizes import nominal, same
from cp_compile.passes.memory.logits import is_pointwise
from cp_compile.passes.memory.tiles import growth
from cp_compile.passes.nodes import (
    aten,
    forward_pass,
    is_random,
    is_recomputed,
    is_tensor,
    packet,
    results_of,
    value,
    view_source,
)
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding, producer_of
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.rules.sorted_tokens import Sorted
from cp_compile.passes.sharding.tokenwise import ignores_positions

_SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@dataclass(eq=False)
class Stretch:
    """Token-wise ops of one pass that can run together, as from one attention call to the next."""

    tokens: Layout
    nodes: dict[Node, None] = field(default_factory=dict)
    #: Whether an op such as attention ends it, rather than a cheap one such as a sort by expert.
    ends_at_work: bool = False


class Stretches:
    """A step is a `Stretch`, or a node that is in none."""

    def __init__(self, graph: Graph, sharding: Sharding) -> None:
        self.graph, self.sharding = graph, sharding
        self._bases: dict[Layout, Layout] = {}
        #: The token-wise ops, and the items of their results, each with the layout of its tokens.
        self.tokens = self._find_tokenwise()
        self.forward = forward_pass(graph)
        calls = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
        self.forward_steps = self._in_stretches(node for node in calls if node in self.forward)
        self.backward_steps = self._in_stretches(node for node in calls if node not in self.forward)
        self.of_forward = [step for step in self.forward_steps if isinstance(step, Stretch)]
        self.stretch_of = {node: stretch for stretch in self.of_forward for node in stretch.nodes}
        self.saved = self._choose_saved()

    def is_cheap(self, node: Node) -> bool:
        """Whether it is token-wise and follows from no sharded work, as a dropout mask or an embedding."""
        return node in self.tokens and producer_of(node)[0] not in self.sharding.anchored

    def is_inlined(self, node: Node) -> bool:
        """Whether each tile that reads it computes it, rather than take it from another."""
        is_view = getattr(producer_of(node)[0].target, "is_view", False)
        is_sorted = isinstance(self.sharding.placement(node), Sorted)
        return node in self.tokens and (is_view or is_sorted or self.is_cheap(node))

    def is_checkpointed(self, stretch: Stretch) -> bool:
        return any(is_recomputed(node) for node in stretch.nodes if rule_for(node).is_costly)

    def base(self, node: Node) -> Node:
        """What a token-wise view shows all of."""
        while node in self.tokens and is_tensor(node) and getattr(node.target, "is_view", False):
            if not same(value(node).numel(), value(node.args[0]).numel()):
                break
            node = node.args[0]
        return node

    def reads_within_tile(self, node: Node, x: Node) -> bool:
        """Whether a tile of `node` needs only the same tile of `x`."""
        if node not in self.tokens or self.tokens.get(x) != self.tokens[node]:
            return False
        held = self.sharding.placement(x)
        wanted = [placement for operand, placement in self.sharding.operand_placements(node) if operand is x]
        return node.target is operator.getitem or (isinstance(held, Shard) and all(held == each for each in wanted))

    def reach(self, roots: Iterable[Node], computed: Collection[Node]) -> tuple[set[Node], list[Node]]:
        """What a tile computes for `roots`, given which ops are `computed` in it, and what it reads from outside."""
        pending = list(roots)
        inside, outside = set(pending), dict[Node, None]()
        for node in pending:
            for x in node.all_input_nodes:
                is_own = node.target is operator.getitem or self.is_inlined(x) or x in computed
                if not (is_own and self.reads_within_tile(node, x)):
                    outside[x] = None
                elif x not in inside:
                    inside.add(x)
                    pending.append(x)
        orders = (x.order for node in inside if node in self.sharding.strategies for x in _sorted(self, node))
        return inside, sorted({*outside, *orders})

    def _find_tokenwise(self) -> dict[Node, Layout]:
        sharding, tokens = self.sharding, dict[Node, Layout]()
        written = {node.args[0] for node in self.graph.find_nodes(op="call_function", target=aten.copy_.default)}
        for node, strategy in sharding.strategies.items():
            reads_written = not written.isdisjoint(map(view_source, node.all_input_nodes))
            if not reads_written and node not in sharding.traded and self._is_tokenwise(node, strategy):
                bases = set(map(self._base_layout, strategy.shards))
                tokens |= {node: bases.pop()} if len(bases) == 1 else {}
        # Sorted tokens exist only within a tile, so all the ops on them must be in it.
        apart = {x.order for node in sharding.anchored - tokens.keys() for x in _sorted(self, node)}
        tokens = {node: x for node, x in tokens.items() if apart.isdisjoint(s.order for s in _sorted(self, node))}
        items = [user for node in tokens for user in node.users if user.target is operator.getitem]
        return tokens | {item: tokens[item.args[0]] for item in items}

    def _is_tokenwise(self, node: Node, strategy: OpStrategy) -> bool:
        op, is_anchored = node.target, node in self.sharding.anchored
        if not isinstance(op, OpOverload) or node.is_impure() or is_random(node) or op is aten.view.dtype:
            return False
        if (library_of(op) == "cp_compile" and op is not ops.uniform) or has_free_unbacked_symbols(value(node)):
            return False
        if not all(is_tensor(x) or isinstance(value(x), torch.SymInt) for x in node.all_input_nodes):
            return False
        if not all(x is None or isinstance(x, Shard) for x in strategy.operands):
            return False
        is_product = rule_for(node).is_costly or rule_for(node).needs_entries
        may_sum = is_anchored and (is_product or packet(node) is aten.sum)
        if not all(isinstance(x, Shard) or (x == SUM and may_sum) for x in strategy.results[: len(results_of(node))]):
            return False
        if _sorted(self, node):  # a product by groups, or a look-up that sorts, only asks where its tokens went
            is_routed = is_product or packet(node) in (aten.index, aten.index_put)
            return is_anchored and (ignores_positions(node, strategy) or (is_routed and not strategy.communicates))
        return ignores_positions(node, strategy)

    def _base_layout(self, shard: Shard) -> Layout:
        """That of the tokens of which the shard has a whole number of entries each. Attention's come first."""
        if shard.layout not in self._bases:
            strategies = self.sharding.strategies
            named = {x.layout for node in strategies if rule_for(node).seed for x in strategies[node].shards}
            layouts = sorted(self.sharding.layouts, key=lambda x: (x not in named, nominal(x.length)))
            self._bases[shard.layout] = next((x for x in layouts if growth(shard, x) is not None), shard.layout)
        return self._bases[shard.layout]

    def _in_stretches(self, nodes: Iterable[Node]) -> list[Node | Stretch]:
        """A stretch ends where another op reads it. Ops that only finish its sums wait for that."""
        steps: list[Node | Stretch] = []
        growing: dict[Layout, Stretch] = {}
        waiting: dict[Stretch, list[Node]] = {}
        owners: dict[Node, Stretch] = {}

        def end(stretch: Stretch) -> None:
            steps.extend([growing.pop(stretch.tokens), *waiting.pop(stretch)])

        for node in nodes:
            outside = [x for x in node.all_input_nodes if not self.reads_within_tile(node, x)]
            read = list(dict.fromkeys(owners[x] for x in outside if owners.get(x) in waiting))
            strategy = self.sharding.strategies.get(producer_of(node)[0])
            is_sharded = any(isinstance(self.sharding.placement(x), Shard) for x in outside)
            if len(read) == 1 and not (is_sharded or (strategy and strategy.shards)):
                owners[node] = read[0]
                waiting[read[0]].append(node)
                continue
            for stretch in read:
                stretch.ends_at_work = rule_for(node).is_costly
                end(stretch)
            if node not in self.tokens or self.is_cheap(node):
                steps.append(node)
                continue
            owners[node] = stretch = growing.setdefault(self.tokens[node], Stretch(self.tokens[node]))
            stretch.nodes[node] = None
            waiting.setdefault(stretch, [])
        for stretch in list(waiting):
            end(stretch)
        return steps

    def _choose_saved(self) -> set[Node]:
        """Of what one stretch hands to another, enough that no recomputation goes back past an attention call."""
        saved = set(map(self.base, filter(self._must_be_saved, self.stretch_of)))
        unsaved = set(self.stretch_of) - saved
        handed = {self.base(x) for each in self.of_forward for x in self.reach(self._own(each), set(each.nodes))[1]}
        for node in sorted(handed & unsaved):
            stretch, (computed, operands) = self.stretch_of[node], self.reach([node], unsaved)
            goes_back = any(self.stretch_of.get(x, stretch) is not stretch and not self.is_inlined(x) for x in computed)
            follows_saved = any(self.stretch_of.get(x) is stretch for x in operands)
            if goes_back or (stretch.ends_at_work and not follows_saved):
                saved.add(node)
                unsaved.remove(node)
        return saved

    def _own(self, stretch: Stretch) -> list[Node]:
        return [node for node in stretch.nodes if not self.is_inlined(node)]

    def _must_be_saved(self, node: Node) -> bool:
        """What a checkpoint's policy says so of, sums, and choices such as a top-k's, which rounding could change."""
        held = self.sharding.placement(node)
        if not is_tensor(node) or isinstance(held, Sorted):
            return False
        is_choice = value(node).dtype == torch.int64 and not (is_pointwise(node) or self.is_inlined(node))
        return is_choice or held == SUM or node.meta.get("recompute") in _SAVED


def _sorted(stretches: Stretches, node: Node) -> list[Sorted]:
    return [x for x in stretches.sharding.strategies[node].shards if isinstance(x, Sorted)]
