"""The passes that run on the joint forward and backward graph, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch.fx import Graph

from cp_compile import torch_internals as internals
from cp_compile.collectives import Group
from cp_compile.passes.boundaries import Edge, keep_outputs_sharded
from cp_compile.passes.canonical import canonicalize
from cp_compile.passes.chunking import chunk_logits
from cp_compile.passes.digests import share_digests
from cp_compile.passes.gradients import defer_sums, overlap_sums, sink_readers
from cp_compile.passes.masks import lift_masks
from cp_compile.passes.ordering import bucket_reductions, chain_collectives
from cp_compile.passes.partition import partition
from cp_compile.passes.propagate import SEEDS, Fallback, Sharding
from cp_compile.passes.randomness import index_random_numbers
from cp_compile.passes.replay import allow_replay

log = logging.getLogger("cp_compile.passes")


def show(name: str, graph: Graph) -> None:
    """For ``TORCH_LOGS=+cp_compile`` and tlparse."""

    def text() -> str:
        return graph.python_code("self", verbose=True).src

    internals.log_graph(f"cp_compile_{name}", text)
    if log.isEnabledFor(logging.DEBUG):
        log.debug("after %s:\n%s", name, text())


@dataclass
class Pipeline:
    """One run over one graph, and what it found."""

    group: Group
    may_stay_sharded: Callable[[int, bool], bool] = lambda output, is_anchored: False
    #: The inputs whose gradients something else averages over the group.
    averaged: Collection[int] = ()
    chunks_logits: bool = True
    #: Whether Inductor may compile the chunks.
    fuses: bool = False
    #: Whether Inductor records CUDA graphs.
    replays: bool = False
    sharding: Sharding | None = None
    edges: dict[int, Edge] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)

    def run(self, graph: Graph, until: str | None = None) -> None:
        if not any(graph.find_nodes(op="call_function", target=op) for op in SEEDS):
            return  # Inductor also hands over the bodies of higher-order ops
        for name, step in self._steps():
            step(graph)
            show(name, graph)
            if name == until:
                break
        graph.lint()

    def _steps(self) -> list[tuple[str, Callable[[Graph], None]]]:
        chunking = [("chunk_logits", lambda graph: chunk_logits(graph, self.fuses))] if self.chunks_logits else []
        digests = "share_digests", lambda graph: share_digests(graph, self.group)
        replay = [("allow_replay", allow_replay)] if self.replays else []
        if self.group.size == 1:
            return [("lift_masks", lift_masks), *chunking, digests, *replay]
        return [
            ("lift_masks", lift_masks),
            ("canonicalize", canonicalize),
            ("index_random_numbers", index_random_numbers),
            ("propagate", self._propagate),
            ("partition", self._partition),
            digests,
            ("defer_sums", lambda graph: defer_sums(graph, self.averaged, self.group.size)),
            ("sink_readers", sink_readers),
            ("bucket_reductions", bucket_reductions),
            ("overlap_sums", overlap_sums),
            *chunking,  # each rank decides alone, so the messages must be settled by now
            ("chain_collectives", self._chain_collectives),
            *replay,
        ]

    def _propagate(self, graph: Graph) -> None:
        self.sharding = Sharding.of(graph, self.group)
        self.edges = keep_outputs_sharded(graph, self.sharding, self.may_stay_sharded)
        self.fallbacks = self.sharding.fallbacks()

    def _partition(self, graph: Graph) -> None:
        assert self.sharding
        partition(graph, self.sharding)

    def _chain_collectives(self, graph: Graph) -> None:
        assert self.sharding
        axes = self.sharding.axes
        chain_collectives(graph, any(map(axes.has_empty_shard, axes.layouts)))
