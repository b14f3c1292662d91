"""One Dynamo graph on its way to the compiler: attention captured, and the graph's edge marked."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from cp_compile import compiler, ops, options, regions
from cp_compile import torch_internals as internals
from cp_compile.agreement import fingerprint
from cp_compile.attention.spec import Machine
from cp_compile.collectives import Group
from cp_compile.lazy_mask import LazyMask
from cp_compile.logits import Head
from cp_compile.options import Settings
from cp_compile.passes import boundaries, crossing_masks, heads
from cp_compile.passes.capture import Preferences, capture
from cp_compile.passes.capture.backends import note_sdpa_backends
from cp_compile.passes.capture.scores import name_of
from cp_compile.passes.factors import Axes
from cp_compile.passes.nodes import fake_like, is_tensor, value
from cp_compile.passes.pipeline import Pipeline, show
from cp_compile.runtime import Input
from cp_compile.sharded import ShardedTensor

#: Settings that a graph has one of, even if a decorator within it sets them.
_PER_GRAPH = ("mesh", "outputs", "chunk_logits", "compiler", "timeout", "gather_timeout")


def all_nodes(module: GraphModule) -> list[Node]:
    return [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]


def device_of(graph: Graph) -> torch.device:
    devices = [value(node).device for node in graph.nodes if is_tensor(node)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def settings_for(module: GraphModule, given: Mapping[str, Any]) -> Settings:
    found: dict[str, Any] = {}
    for node in all_nodes(module):
        for name, x in regions.options_at(node).items():
            if name in _PER_GRAPH and found.setdefault(name, x) != x:
                raise ValueError(
                    f"cp_compile: decorators in one graph set {name} to both {found[name]!r} and {x!r}. "
                    "Give them one value."
                )
    return dataclasses.replace(options.resolve(given), **found)


class Job:
    def __init__(
        self, module: GraphModule, inputs: list[Any], settings: Settings, group: Group, ranks_per_node: int
    ) -> None:
        self.module, self.inputs, self.settings, self.group = module, inputs, settings, group
        self.device, self._ranks_per_node = device_of(module.graph), ranks_per_node
        internals.detach_graph(module)
        if self.device.type == "cuda":
            note_sdpa_backends(module, internals.sdpa_backends())
        # Capture runs fake ops with gradients, which an enclosing checkpoint must not count.
        with internals.without_saved_tensor_hooks():
            has_attention = capture(module, Preferences(group.size, self._preferences))
        self._escaping = escaping = boundaries.escaping_inputs(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.signature = [self._accept(number, node, node in escaping) for number, node in enumerate(placeholders)]
        takes_shards = any(x.stays_sharded for x in self.signature)
        self.is_parallel = group.size > 1 and (has_attention or takes_shards)
        self.averaged: list[int] = []
        show("capture", module.graph)

        self._trains = [is_tensor(x) and value(x).requires_grad for x in boundaries.outputs_of(module.graph)]
        # A finished inference call gives plain tensors, so that ``if rank == 0: save(out)`` works.
        is_finished = not any(self._trains) and internals.ends_in_return(module) and not takes_shards
        self._gathers_outputs = settings.outputs == "full" or (settings.outputs == "auto" and is_finished)
        self.heads: dict[int, Head] = {}
        if settings.chunk_logits and self.is_parallel:
            self.heads = {} if self._gathers_outputs else heads.postpone_logits(module.graph, group.size)
            heads.hoist_slices(module.graph, group.size)

    def _preferences(self, node: Node) -> tuple[str, str, Machine]:
        settings = dataclasses.replace(self.settings, **regions.options_at(node))
        return settings.strategy, settings.kernel, settings.machine(self.device, self._ranks_per_node)

    def _accept(self, number: int, node: Node, escapes: bool) -> Input:
        """AOTAutograd never sees a `ShardedTensor`: it gets the shard, or the whole tensor."""
        given, fake, name = self.inputs[number], value(node), internals.source_name(node)
        if isinstance(given, LazyMask):
            return self._accept_mask(number, node, escapes)
        if not isinstance(given, ShardedTensor):
            return Input(name, internals.is_module_state(node))
        edge, group, is_whole = given.__tensor_flatten__()[1]
        stays = not (is_whole or escapes) and group == self.group and group.size > 1
        stays = stays and Axes(group).is_long(edge.length(fake))
        length = None
        with internals.detect_fake_mode(self.inputs) as mode:
            example = fake_like(fake, mode)
            if stays:
                example = ops.to_local(example, *edge, edge.length(fake), group.size, group.rank)
                length = boundaries.take_shard(self.module.graph, node, edge, group)
            # A leaf could not be written to.
            self.inputs[number] = example.requires_grad_(fake.requires_grad).clone()
        self.inputs += [] if length is None else [length]
        return Input(name, is_lazy=True, stays_sharded=stays, passes_length=length is not None)

    def _accept_mask(self, number: int, node: Node, escapes: bool) -> Input:
        fake = value(node)
        recipe = (fake if isinstance(fake, LazyMask) else self.inputs[number])._contents
        stays = not (recipe.is_whole or escapes)
        mode = internals.detect_fake_mode(self.inputs)
        with mode:
            self.inputs[number] = torch.empty(() if stays else fake.shape, dtype=fake.dtype, device=fake.device)
            self.inputs[number] = self.inputs[number].expand(fake.shape) if stays else self.inputs[number]
        if stays:
            crossing_masks.take_formula(self.module.graph, node, recipe.formula, recipe.operands)
            self.inputs += [fake_like(x, mode) for x in recipe.operands]
        return Input(internals.source_name(node), is_lazy=True, stays_formula=stays)

    def defer_sums(self) -> None:
        """Leave the parameters' gradients to be averaged over the group."""
        inputs = enumerate(self.module.graph.find_nodes(op="placeholder"))
        self.averaged = [
            number
            for number, node in inputs
            if internals.is_parameter(node) and value(node).requires_grad and node not in self._escaping
        ]

    def return_formulas(self) -> dict[int, crossing_masks.Formula]:
        """Masks leave as formulas wherever another graph may follow."""
        is_last = internals.ends_in_return(self.module) and not torch.is_grad_enabled()
        if self.settings.outputs == "full" or (self.settings.outputs == "auto" and is_last):
            return {}
        return crossing_masks.return_formulas(self.module.graph)

    def pipeline(self, replays: bool = False) -> Pipeline:
        """Cheap values that need no gradient, such as rotary tables, leave the graph whole."""
        return Pipeline(
            self.group,
            lambda output, anchored: (
                not self._gathers_outputs and output < len(self._trains) and (anchored or self._trains[output])
            ),
            self.averaged,
            self.settings.chunk_logits,
            self.settings.compiler == "inductor",
            replays,
        )

    def fingerprint(self) -> int:
        """The same on all ranks that run the same program.

        It leaves out sizes that are nodes: Dynamo's symbols for local sizes, and their names, can differ by rank.
        """
        nodes = [x for x in all_nodes(self.module) if not isinstance(value(x), torch.SymInt | torch.SymBool)]
        names = {x: internals.source_name(x) for x in nodes if x.op == "placeholder" and x.graph is self.module.graph}
        names |= {x: str(number) for number, x in enumerate([x for x in nodes if x not in names])}
        calls = [
            (name_of(x), torch.fx.map_arg((x.args[: 4 if x.target is ops.from_local else None], x.kwargs), names.get))
            for x in nodes
            if x.op != "placeholder"
        ]
        text = re.sub(r"index=\d+|cuda:\d+|0x[0-9a-f]+", "", repr(calls))
        dtypes = [value(x).dtype for x in nodes if is_tensor(x)]  # as autocast has made them
        settings = bool(self.averaged), self.settings.outputs, self.settings.compiler, self.settings.chunk_logits
        return fingerprint((text, dtypes, settings, internals.partitioner_settings(), compiler.source_hash()))
