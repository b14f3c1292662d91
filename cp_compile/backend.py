"""The ``"cp"`` backend: what happens to each graph that Dynamo hands over."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cp_compile import compiler, ops
from cp_compile import options as settings_module
from cp_compile import torch_internals as internals
from cp_compile.agreement import fingerprint
from cp_compile.attention.spec import Machine
from cp_compile.collectives import Group
from cp_compile.errors import FallbackError, warn_once
from cp_compile.mesh import find_group
from cp_compile.options import Settings
from cp_compile.passes import boundaries
from cp_compile.passes.boundaries import Edge
from cp_compile.passes.capture import Preferences, capture
from cp_compile.passes.capture.scores import name_of
from cp_compile.passes.factors import Axes
from cp_compile.passes.nodes import is_tensor, region_options, source_line, value
from cp_compile.passes.partition import Fallback
from cp_compile.passes.pipeline import Pipeline, show
from cp_compile.runtime import CompiledGraph, Input
from cp_compile.sharded import ShardedTensor

_HEAVY = ("linear", "matmul", "bmm", "einsum", "conv1d", "conv2d", "conv3d", "addmm", "flex_attention")


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    ours, theirs = _split_options(mode, options or {})
    settings = settings_module.resolve(ours)
    device = device_of(module.graph)
    group, ranks_per_node = find_group(settings.mesh, device)
    world = dist.group.WORLD
    internals.recompile_unless(
        lambda: settings_module.resolve(ours) == settings and dist.group.WORLD is world, "cp_compile's settings changed"
    )

    job = Job(module, list(inputs), settings, group, ranks_per_node)
    edges = job.find_sharded_outputs() if job.is_parallel else {}
    program = job.fingerprint()
    if edges:
        boundaries.return_shards(module.graph, edges, group)
    module.recompile()

    def run(graph: Graph) -> None:
        job.partition(graph)

    if settings.compiler == "eager":
        compiled = compiler.without_inductor(module, job.inputs, run)
    else:
        compiled = compiler.with_inductor(module, job.inputs, run, repr((group, settings.strict)), theirs)
    if group.size > 1:
        _warn_if_sharding_stops(job)
    if not job.is_parallel and not any(x.is_sharded for x in job.signature):
        return compiled
    return CompiledGraph(compiled, job.signature, edges, group if job.is_parallel else Group(), device, program, settings.gather_timeout)


def _split_options(mode: str | None, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and Inductor's."""
    ours = {name: x for name, x in options.items() if settings_module.is_ours(name)}
    theirs = {name: x for name, x in options.items() if name not in ours}
    for name in theirs:
        if name.replace("-", "_") not in (known := internals.inductor_config.get_config_copy()):
            raise ValueError(settings_module.unknown_option(name, known))
    return settings_module.parse(ours), internals.inductor_options(mode, theirs)


def device_of(graph: Graph) -> torch.device:
    devices = [value(node).device for node in graph.nodes if is_tensor(node)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Job:
    """One Dynamo graph on its way to the compiler. It starts by capturing attention and marking inputs."""

    def __init__(self, module: GraphModule, inputs: list[Any], settings: Settings, group: Group, ranks_per_node: int) -> None:
        self.module, self.inputs, self.settings, self.group = module, inputs, settings, group
        self._ranks_per_node = ranks_per_node
        self.has_attention = capture(module, Preferences(group.size, self._preferences))
        escaping = boundaries.escaping_inputs(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.signature = [self._accept(number, node, node in escaping) for number, node in enumerate(placeholders)]
        self.takes_shards = any(x.stays_sharded for x in self.signature)
        self.is_parallel = group.size > 1 and (self.has_attention or self.takes_shards)
        show("capture", module.graph)

    def _preferences(self, node: Node) -> tuple[str, str, Machine]:
        settings = dataclasses.replace(self.settings, **region_options(node))
        return settings.strategy, settings.kernel, settings.machine(device_of(self.module.graph), self._ranks_per_node)

    def _accept(self, number: int, node: Node, escapes: bool) -> Input:
        """AOTAutograd never sees a `ShardedTensor`: it gets the shard, or the whole tensor."""
        fake, name = value(node), internals.source_name(node)
        if not isinstance(fake, ShardedTensor):
            return Input(name, internals.is_module_state(node))
        edge, group, is_whole = fake.__tensor_flatten__()[1]
        stays = not (is_whole or escapes) and group == self.group and group.size > 1
        stays = stays and Axes(group).is_long(edge.length(fake))
        with internals.detect_fake_mode(self.inputs):
            example = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
            if stays:
                example = ops.to_local(example, *edge, edge.length(fake), group.size, group.rank)
                boundaries.take_shard(self.module.graph, node, edge, group)
            # A leaf could not be written to.
            self.inputs[number] = example.requires_grad_(fake.requires_grad).clone()
        return Input(name, is_sharded=True, stays_sharded=stays)

    def fingerprint(self) -> int:
        """The same on all ranks that run the same program."""
        modules = [each for each in self.module.modules() if isinstance(each, GraphModule)]
        calls = [
            (node.op, name_of(node), node.args[:5] if node.target is ops.from_local else node.args, node.kwargs)
            for each in modules
            for node in each.graph.nodes
        ]
        text = re.sub(r"index=\d+|cuda:\d+|0x[0-9a-f]+", "", repr(calls))
        return fingerprint((text, self.settings.outputs, self.settings.compiler, compiler.source_hash()))

    def partition(self, graph: Graph) -> Pipeline:
        pipeline = Pipeline(self.group)
        pipeline.run(graph)
        for fallback in pipeline.fallbacks:
            self.report(fallback)
        return pipeline

    def report(self, fallback: Fallback) -> None:
        message = (
            f"{fallback.op} at {fallback.source} has no sharding rule along the sequence, "
            "so its input is gathered and it runs whole on every rank."
        )
        if self.settings.strict if fallback.strict is None else fallback.strict:
            raise FallbackError(f"cp_compile: {message} Set strict=False to allow that.")
        warn_once(f"{message} The result is right, but costs time and memory.", key=fallback.source)

    def find_sharded_outputs(self) -> dict[int, Edge]:
        """Trace once to learn which outputs are sharded. It also reports fallbacks when the caches are warm."""
        graph, edges = self.module.graph, {}

        def look(joint: Graph) -> None:
            pipeline = self.partition(joint)
            edges.update(pipeline.outputs)

        with boundaries.probed_outputs(graph):
            self.module.recompile()
            compiler.inspect(self.module, self.inputs, look)
        outputs = boundaries.outputs_of(graph)
        trains = any(isinstance(value(x), Tensor) and value(x).requires_grad for x in outputs)
        # A finished inference call gives plain tensors, so that ``if rank == 0: save(out)`` works.
        is_finished = not trains and internals.ends_in_return(self.module) and not self.takes_shards
        if self.settings.outputs == "full" or (self.settings.outputs == "auto" and is_finished):
            return {}
        return {number: edge for number, (edge, anchored) in edges.items() if anchored or value(outputs[number]).requires_grad}


def _warn_if_sharding_stops(job: Job) -> None:
    nodes = job.module.graph.nodes
    if not job.is_parallel and (heavy := next((node for node in nodes if name_of(node) in _HEAVY), None)):
        warn_once(
            f"found no attention and no sharded input in the graph around {source_line(heavy)}, so it runs whole "
            "on every rank. If a graph break cuts it off from the attention, remove the break; "
            "otherwise name the sequence with cp_compile.shard(x, dim)."
        )
    if job.is_parallel and internals.is_last_compile():
        warn_once(
            "this function has reached Dynamo's recompile limit. A call that needs one more compile will run "
            "whole on every rank. See why it recompiles with TORCH_LOGS=recompiles, or raise "
            "torch._dynamo.config.recompile_limit."
        )
