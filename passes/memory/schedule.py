"""The order in which a graph computes, computes again and moves its values under a memory plan.

It changes nothing: `footprint` counts what a schedule holds, and `rewriting` carries one out.
"""

import enum
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from cp_compile.attention import ops as attention_ops
from cp_compile.ir.footprint import MemoryPlan
from cp_compile.ir.layout import Layout
from cp_compile.ir.placement import is_ordered_shard
from cp_compile.ir.sizes import Size, nominal
from cp_compile.passes.memory.stretches import Stretch, Stretches
from cp_compile.passes.memory.tiles import growth
from cp_compile.passes.nodes import device_of, is_tensor, size_in_bytes, value
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.passes.sharding.rules import rule_for

#: The rows of a tile's products, on a CPU and elsewhere. Each tile reads the weights and adds to their gradients.
CPU_ROWS, DEVICE_ROWS = 256, 8192
#: A plan that only recomputes takes this many tiles at once, which is as fast as the whole shard.
_UNTILED = 8


class Tiled(NamedTuple):
    """Ops that run a tile of tokens at a time."""

    tokens: Layout
    nodes: Collection[Node]
    operands: Sequence[Node]
    exits: Sequence[Node]
    rows: int
    #: How many tokens of each sequence in the batch make that many rows.
    size: Size


class Move(enum.Enum):
    START_OFFLOAD = enum.auto()
    FINISH_OFFLOAD = enum.auto()
    START_RELOAD = enum.auto()
    FINISH_RELOAD = enum.auto()


class Transfer(NamedTuple):
    move: Move
    node: Node


type Step = Node | Tiled | Transfer


class Schedule(NamedTuple):
    """A step reads the latest copy of each value. Views of a tile's exits are not steps."""

    forward: list[Step]
    backward: list[Step]


def chosen_stretches(stretches: Stretches, share: float) -> list[Stretch]:
    """The first of the forward pass, and those that the program checkpoints."""
    count = math.ceil(share * len(stretches.of_forward))
    return [x for number, x in enumerate(stretches.of_forward) if number < count or stretches.is_checkpointed(x)]


def _with_repeats(steps: Iterable[Step], recomputed: Collection[Node]) -> list[Step]:
    """As AOTAutograd's partitioner has it, each value is computed again just ahead of its first use."""
    ordered: list[Step] = []
    left = set(recomputed)
    for step in steps:
        pending, found = list(operands_of(step)), []
        for node in pending:
            if node in left:
                left.remove(node)
                found.append(node)
                pending += node.all_input_nodes
        ordered += [*sorted(found), step]
    return ordered


def operands_of(step: Step) -> Sequence[Node]:
    if isinstance(step, Node):
        return step.all_input_nodes
    return step.operands if isinstance(step, Tiled) else [step.node]


def results_of_step(step: Step) -> Sequence[Node]:
    return [step] if isinstance(step, Node) else step.exits if isinstance(step, Tiled) else []


class Scheduler:
    """Works back from the outputs, so that each stretch gives only what a later step reads."""

    def __init__(
        self, stretches: Stretches, chosen: Collection[Stretch], is_tiled: bool, repeated: Collection[Node] = ()
    ) -> None:
        """The backward pass computes the `chosen` stretches again. The partitioner has it repeat the `repeated`."""
        self._stretches, self._chosen = stretches, set(chosen)
        rows = CPU_ROWS if device_of(stretches.graph).type == "cpu" else DEVICE_ROWS
        self._rows = rows if is_tiled else _UNTILED * rows
        inside = {node for stretch in chosen for node in stretch.nodes}
        self._needed = self._behind_views(stretches.graph.output_node().all_input_nodes)
        left = [x for x in repeated if x not in inside and inside.isdisjoint(x.all_input_nodes)]
        backward = _with_repeats(self._steps(stretches.backward_steps, inside - stretches.saved), left)
        self._schedule = Schedule(self._steps(stretches.forward_steps, set()), backward)

    def _behind_views(self, nodes: Iterable[Node]) -> set[Node]:
        """The bases of `nodes`, and the sizes from which the views are made again."""
        found = set()
        for node in nodes:
            while node is not self._stretches.base(node):
                found.update(node.all_input_nodes[1:])
                node = node.args[0]
            found.add(node)
        return found

    def _is_whole_step(self, stretch: Stretch, recomputed: set[Node]) -> bool:
        """Or else each of its ops is a step. In the backward pass that depends on what it reads."""
        read = (x for node in stretch.nodes for x in node.all_input_nodes)
        is_all = self._chosen.issuperset(self._stretches.of_forward)
        return is_all or stretch in self._chosen or not recomputed.isdisjoint(map(self._stretches.base, read))

    def _steps(self, given: Sequence[Node | Stretch], recomputed: set[Node]) -> list[Step]:
        steps: list[Step] = []
        units: list[Node | Stretch] = []
        for each in given:
            units += [each] if isinstance(each, Node) or self._is_whole_step(each, recomputed) else each.nodes
        for each in reversed(units):
            pending: list[Step]
            if isinstance(each, Stretch):
                exits = [node for node in each.nodes if node in self._needed]
                pending = [self._tiled(exits, recomputed | set(each.nodes))] if exits else []
            else:
                pending = [each] if each in self._needed or each.is_impure() else []
            for step in pending:
                steps.append(step)
                read = self._behind_views(operands_of(step))
                self._needed |= read - recomputed
                by_tokens: dict[Layout, list[Node]] = {}
                for node in sorted(read & recomputed):
                    by_tokens.setdefault(self._stretches.tokens[node], []).append(node)
                pending += [self._tiled(exits, recomputed) for exits in by_tokens.values()]
        return steps[::-1]

    def _tiled(self, exits: Sequence[Node], computed: set[Node]) -> Tiled:
        stretches, tokens = self._stretches, self._stretches.tokens[exits[0]]
        nodes, operands = stretches.reach(exits, computed)
        strategies = [stretches.sharding.strategies[x] for x in sorted(nodes) if rule_for(x).is_costly]
        counts = [shard.outer * growth(shard, tokens) for each in strategies for shard in each.shards[:1]]
        rows_per_token = min(counts, key=nominal, default=1)
        return Tiled(tokens, nodes, operands, exits, self._rows, (self._rows + rows_per_token - 1) // rows_per_token)

    def schedule(self, plan: MemoryPlan) -> Schedule:
        """A copy starts one stretch or attention call ahead of where it must have finished."""
        forward, backward = self._schedule
        chosen = self._offloaded(plan.offloaded)
        first_reads, last_reads = self._reads(backward, is_first=True), self._reads(forward, is_first=False)
        births = {node: number for number, step in enumerate(forward) for node in results_of_step(step)}
        heavy = [number for number, step in enumerate(backward) if isinstance(step, Tiled) or _is_costly(step)]
        leaving, returning = [], []
        for node in chosen:
            last_read, first_read = last_reads.get(node, births[node]), first_reads[node]
            ahead = max((number for number in heavy if number < first_read and plan.prefetches), default=first_read)
            leaving += _in_two_steps(node, Move.START_OFFLOAD, births[node] + 1, Move.FINISH_OFFLOAD, last_read + 1)
            returning += _in_two_steps(node, Move.START_RELOAD, ahead, Move.FINISH_RELOAD, first_read)
        return Schedule(_inserted(forward, leaving), _inserted(backward, returning))

    def _offloaded(self, share: float) -> list[Node]:
        """The first of the saved activations, by bytes. An lse is small, and pairs attention's two ops."""
        stretches, (forward, backward) = self._stretches, self._schedule
        read = {stretches.base(x) for step in backward for x in operands_of(step)}
        read -= {node for step in backward for node in results_of_step(step)}
        saved = [node for step in forward for node in results_of_step(step) if node in read and is_tensor(node)]
        saved = [node for node in saved if stretches.sharding.is_anchored(node) and not _is_lse(node)]
        saved = [
            x for x in saved if value(x).dtype != torch.int64 and is_ordered_shard(stretches.sharding.placement(x))
        ]
        before = list(itertools.accumulate(map(size_in_bytes, saved), initial=0))
        return [node for node, total in zip(saved, before) if total < share * before[-1]]

    def _reads(self, steps: Sequence[Step], is_first: bool) -> dict[Node, int]:
        """Where the first, or else the last, step that reads each value stands."""
        numbered = list(enumerate(steps))[:: -1 if is_first else 1]
        return {self._stretches.base(x): number for number, step in numbered for x in operands_of(step)}


def _is_costly(step: Step) -> bool:
    return isinstance(step, Node) and rule_for(step).is_costly


def _is_lse(node: Node) -> bool:
    producer, number = producer_of(node)
    return producer.target is attention_ops.attention and number > 0


def _in_two_steps(node: Node, start: Move, first: int, finish: Move, last: int) -> list[tuple[float, Transfer]]:
    """With their places. A finish waits for all copies under way, so it goes ahead of the others that start there."""
    return [(first - 0.5, Transfer(start, node)), (last - (0.75 if last > first else 0.25), Transfer(finish, node))]


def _inserted(steps: Sequence[Step], transfers: Sequence[tuple[float, Transfer]]) -> list[Step]:
    return [step for _, step in sorted([*enumerate(steps), *transfers], key=lambda placed: placed[0])]
