"""Runs a language model's head and loss a few tokens at a time, so that no rank holds its logits.

Where the loss is one number, the forward pass also works out the head's gradients for an upstream gradient of 1,
and the backward pass scales them. Otherwise the backward pass computes the logits again.
Either pass skips the tokens that it can tell to be ignored.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.compat.aot import tangents
from cp_compile.compat.tensors import library_of
from cp_compile.ir.sizes import as_sympy
from cp_compile.passes.builder import Builder
from cp_compile.passes.flops import SUBGRAPH_FLOPS, node_flops
from cp_compile.passes.job import Job
from cp_compile.passes.linearity import is_linear
from cp_compile.passes.memory.footprint import ROW_BYTES
from cp_compile.passes.memory.ignored import Mask, masks_over
from cp_compile.passes.memory.logits import PRODUCTS, REDUCTIONS, Region, is_head
from cp_compile.passes.memory.subgraph import Operand, Subgraph, Unsupported
from cp_compile.passes.nodes import (
    SIZE_QUERIES,
    aten,
    downstream,
    is_random,
    is_recomputed,
    packet,
    save,
    upstream,
    value,
)

#: How many values as wide as the logits a fused chunk holds at once.
_WIDE_VALUES = 2


def chunk_logits(graph: Graph, job: Job) -> None:
    backward = downstream(graph, tangents(graph))
    is_packed = job.prefix_keys is not None  # a dry run has a number in the place of the tree's symbolic size
    for head in [node for node in graph.nodes if node not in backward and is_head(node, job.group.size, is_packed)]:
        if head.users:
            drop_shape_readers(graph, Region(head).exits)
            with contextlib.suppress(Unsupported):
                _Chunking(graph, Region(head), job).run()


def drop_shape_readers(graph: Graph, readers: Iterable[Node]) -> None:
    """Of `readers`, those that would keep a tensor alive for its size or its type."""
    for node in sorted(readers):
        if packet(node) in SIZE_QUERIES:
            with Builder(graph).before(node) as build:
                build.replace_size(node)
        elif packet(node) is aten._assert_tensor_metadata:
            graph.erase_node(node)


class _Chunking:
    def __init__(self, graph: Graph, region: Region, job: Job) -> None:
        self._graph, self._region, self._job = graph, region, job
        self._backward = downstream(graph, tangents(graph))
        self._early = [node for node in region.exits if node not in self._backward]
        self._late = [node for node in region.exits if node in self._backward]

    def run(self) -> None:
        """It changes nothing if it raises."""
        graph, early, late = self._graph, self._early, self._late
        if not all(packet(node) in (*PRODUCTS, *REDUCTIONS, aten.gather) for node in self._region.exits):
            raise Unsupported
        if not early or any(packet(node) in PRODUCTS for node in early):
            raise Unsupported  # an MLP, whose products would all have to run twice
        passes = [exits for exits in (early, late) if exits]
        if any(set(self._subgraph(exits).operands).intersection(self._delayed(exits)) for exits in passes):
            raise Unsupported
        try:
            self._in_one_pass()
        except Unsupported:
            for exits in passes:  # the second reads what the first has replaced
                self._replace(exits, self._call(exits, exits))
        graph.eliminate_dead_code()

    def _subgraph(self, exits: Sequence[Node]) -> Subgraph:
        return Subgraph(self._region, exits, downstream(self._graph, exits))

    def _delayed(self, exits: Sequence[Node]) -> list[Node]:
        """What must wait for the last exit."""
        return sorted(node for node in downstream(self._graph, exits[:-1]) if node < exits[-1])

    def _in_one_pass(self) -> None:
        graph, region, early, late = self._graph, self._region, self._early, self._late
        needed, rows = upstream(graph, late), as_sympy(region.rows // self._job.group.size)
        sources = [node for node in tangents(graph) if node in needed]
        if len(sources) != 1 or value(sources[0]).ndim or any(value(x).dtype == torch.float16 for x in region.wide):
            raise Unsupported  # float16 needs its loss scale from the start
        is_checkpointed = any(map(is_recomputed, region.wide))
        if is_checkpointed or (isinstance(rows, int) and rows < region.inner):
            raise Unsupported  # it would save a gradient the size of the weight, where the user wants less saved
        varying = self._backward & needed
        if not all(is_linear(node, varying) for node in varying - set(sources)):
            raise Unsupported
        if not self._can_be_had(self._subgraph(early + late).operands, early):
            raise Unsupported
        results = self._call(early + late, early)
        self._replace(early, results)
        for node, result in zip(late, results[len(early) :]):
            with Builder(graph).before(node) as build:
                scaled = build.cast(build(aten.mul.Tensor, result, sources[0]), value(node).dtype)
                node.replace_all_uses_with(build.reshape(scaled, value(node).shape))

    def _can_be_had(self, nodes: Iterable[Node], exits: Sequence[Node]) -> bool:
        """Whether `nodes` can be computed ahead of `exits`."""
        inputs = upstream(self._graph, nodes)
        later = [node for node in inputs if node > exits[-1] and node.op != "placeholder"]
        return inputs.isdisjoint(exits) and all(map(_is_repeatable, later))

    def _fetcher(self, build: Builder, place: Node) -> Callable[[Node], Any]:
        """Gives a node's value ahead of `place`. Within the forward pass, the upstream gradient counts as 1."""

        @functools.cache
        def fetch(node: Node) -> Any:
            if node < place and (node not in self._backward or place in self._backward):
                return node
            if node.op == "placeholder":
                return build.full([], 1, value(node))
            if isinstance(value(node), torch.SymInt):
                return value(node)
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fetch)
            return build(node.target, *args, **kwargs)

        return fetch

    def _triggers(self, exits: Sequence[Node], subgraph: Subgraph, last: Node) -> list[Mask | Operand]:
        """What is zero for the tokens that can be skipped. It is empty if none can."""
        early = [node for node in exits if node not in self._backward]
        masks = masks_over(early, self._region, self._backward) if early else []
        if masks is None or not self._can_be_had([mask.node for mask in masks], early or [last]):
            return []
        is_proportional = all(is_linear(node, self._backward) for node in subgraph.nodes & self._backward)
        if not is_proportional or any(x.node in self._backward for x in subgraph.shared.values()):
            return []
        return [*masks, *(x for x in subgraph.rows.values() if x.node in self._backward)]

    def _call(self, exits: Sequence[Node], ahead_of: Sequence[Node]) -> list[Node]:
        """The op's result for each exit."""
        subgraph, place = self._subgraph(exits), ahead_of[-1]
        reasons = self._triggers(exits, subgraph, place)
        with Builder(self._graph).before(place) as build:
            fetch = self._fetcher(build, place)

            def matrix(found: Operand | Mask) -> Node:
                x = fetch(found.node)
                if isinstance(found, Mask):
                    x = build(aten.logical_not.default, x) if found.is_inverted else x
                    found = Operand(found.node, value(found.reader).shape, has_columns=False)
                lead, columns = list(found.lead or ()), list(value(x).shape[-1:]) if found.has_columns else []
                return build.reshape(
                    build(aten.expand.default, x, lead + columns), [math.prod(lead), *(columns or [1])]
                )

            rows, triggers = list(map(matrix, subgraph.rows.values())), list(map(matrix, reasons))
            shared = [fetch(found.node) for found in subgraph.shared.values()]
            kinds = [
                "gradient" if x in self._backward and kind == "rows" else kind for x, kind in zip(exits, subgraph.kinds)
            ]
            how = as_sympy(self._region.inner), None, self._job.settings.compiler == "inductor", "", None
            node = build(ops.by_rows, rows, shared, triggers, subgraph.code, kinds, list(subgraph.sizes.values()), *how)
            results = [build.item(node, number) for number in range(len(exits))]
        node.meta[SUBGRAPH_FLOPS] = sum(map(node_flops, subgraph.nodes))
        widest = max(value(x).element_size() for x in self._region.wide)
        node.meta[ROW_BYTES] = _WIDE_VALUES * widest * as_sympy(self._region.width)
        if place not in self._backward:
            save(node)
        return results

    def _replace(self, exits: Sequence[Node], results: Sequence[Node]) -> None:
        delayed = self._delayed(exits)
        with Builder(self._graph).before(exits[-1]) as build:
            for node, result in zip(exits, results):
                node.replace_all_uses_with(build.reshape(result, value(node).shape))
        for node in delayed:
            exits[-1].prepend(node)


def _is_repeatable(node: Node) -> bool:
    is_atens = node.op == "call_function" and library_of(node.target) in (None, "aten", "prims")
    return is_atens and not (is_random(node) or node.is_impure())
