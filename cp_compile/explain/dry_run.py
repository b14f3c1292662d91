"""``explain``: the plan for any number of ranks, made in one process with no activations."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cp_compile import ops
from cp_compile.attention import digest
from cp_compile.attention import ops as attention_ops
from cp_compile.attention.plan import Plan
from cp_compile.comm.group import Group
from cp_compile.compat.aot import saved_for_backward
from cp_compile.compat.autograd import has_saved_tensor_hooks
from cp_compile.compat.dynamo import graph_break, uncompiled, unlimited_recompiles
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import detect_fake_mode, is_wrapper, pytree, real_tensors
from cp_compile.explain.evaluator import Evaluator
from cp_compile.explain.memory import MemoryReport
from cp_compile.explain.meter import Meter
from cp_compile.explain.report import AttentionReport, Explanation
from cp_compile.explain.traffic import backward_bytes, listed_bytes, moved_bytes, reduced_bytes, state_bytes
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.footprint import SAVE, MemoryPlan
from cp_compile.ir.spec import Spec
from cp_compile.kernels.interface import PRODUCTS
from cp_compile.options import parse, resolve
from cp_compile.passes import aot, pipeline
from cp_compile.passes.attention_calls import attention_calls
from cp_compile.passes.flops import count_flops
from cp_compile.passes.job import Job, settings_for
from cp_compile.passes.memory.heads import hoist_slices
from cp_compile.passes.nodes import (
    all_nodes,
    arguments,
    device_of,
    is_tensor,
    outputs_of,
    size_in_bytes,
    source_line,
    value,
    values,
)
from cp_compile.passes.prefixes.analysis import CannotShare
from cp_compile.passes.sharding.boundaries import probed_outputs
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.prefixes.search import Search
from cp_compile.recurrence.ops import RECURRENCE
from cp_compile.runtime.activity import Flops, Prefixes
from cp_compile.runtime.call import with_extra_inputs
from cp_compile.runtime.contents import Contents
from cp_compile.runtime.packed import Packing
from cp_compile.runtime.sharded import ShardedTensor

_ACCELERATORS_PER_NODE = 8


def explain(
    model: Callable[..., Any], *args: Any, world_size: int, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """What ``torch.compile(model, backend="cp", options=options)(*args, **kwargs)`` would do on `world_size` ranks.

    The model may be on the meta device. Give it real token ids, positions and padding masks even then:
    their values decide which tiles are skipped.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"cp_compile.explain: world_size is {world_size!r}, but must be a positive whole number.")
    model, given = uncompiled(model), parse(options or {})
    explanation = _DryRun(world_size, given).run(model, args, kwargs)
    if (budget := resolve(given).memory_budget) is None:
        return explanation
    return _DryRun(world_size, given, explanation.memory.choose_plan(budget)).run(model, args, kwargs)


class _Trace(NamedTuple):
    job: Job
    graph: Graph
    saved_bytes: int


def _trace(job: Job) -> _Trace:
    found = []

    def look(joint: Graph) -> None:
        pipeline.run_after_autograd(joint, job)
        count_flops(joint, job)  # of a graph that no pass looks at
        found.append(_Trace(job, joint, _saved_bytes(joint)))

    aot.inspect(job.module, job.inputs, look)
    return found[0]


class _DryRun:
    """A backend that plans each graph, and returns stand-ins for its outputs."""

    def __init__(self, world_size: int, options: dict[str, Any], memory_plan: MemoryPlan | None = None) -> None:
        self.group, self.options = Group("explain", 0, world_size) if world_size > 1 else Group(), options
        self.explanation = Explanation(world_size, MemoryReport(world_size, memory_plan or SAVE))
        self._memory_plan = memory_plan
        #: The values behind stand-ins, or None if they are unknown, each with the stand-in to keep its id.
        self._values: dict[int, tuple[Tensor, Tensor | None]] = {}
        #: By the id of a stand-in.
        self._packings: dict[int, Packing] = {}
        self._plans: dict[Any, Plan] = {}

    def run(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Explanation:
        if isinstance(model, torch.nn.Module) and any(x.is_meta for x in model.parameters()):
            args, kwargs = pytree.tree_map_only(Tensor, self._to_meta, (args, kwargs))

        def call() -> Any:
            return model(*args, **kwargs)

        call.__code__ = call.__code__.replace()  # its own cache, which goes with it
        with unlimited_recompiles(), Meter(self.explanation.flops):
            torch.compile(call, backend=self.backend, dynamic=False)()
        return self.explanation

    def _to_meta(self, x: Tensor) -> Tensor:
        return self._stand_in(torch.empty_like(x, device="meta").requires_grad_(x.requires_grad), self._known(x))

    def _stand_in(self, x: Tensor, known: Tensor | None) -> Tensor:
        self._values[id(x)] = x, known
        return x

    def _known(self, x: Any) -> Any:
        if id(x) in self._values:
            return self._values[id(x)][1]
        if isinstance(x, Tensor):
            return None if x.is_meta or is_wrapper(x) else x.detach()
        return x

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        settings = settings_for(module, self.options)
        on_cpu = device_of(module.graph).type == "cpu"
        ranks_per_node = self.group.size if on_cpu else _ACCELERATORS_PER_NODE
        job = Job(
            module, list(inputs), settings, self.group, ranks_per_node, is_dry_run=True, memory_plan=self._memory_plan
        )
        pipeline.run_before_autograd(job, until=hoist_slices)
        outputs, logits = outputs_of(module.graph), job.convention.logits
        examples = [logits[i].example if i in logits else value(x) for i, x in enumerate(outputs)]
        job.inputs = _off_meta(module, job.inputs)
        with probed_outputs(module):
            plain = _trace(job)
        search = Search(job) if settings.share_prefixes else None

        @torch.compiler.disable
        def run(*args: Any) -> list[Any]:
            with real_tensors():
                return stand_ins(args)

        def stand_ins(args: Sequence[Any]) -> list[Any]:
            known = list(map(self._known, args))
            traced, given, packings = (search and self._shared(search, job, args)) or (plain, known, {})
            self._account(traced.graph, Evaluator(traced.graph, given))
            self.explanation.fallbacks += traced.job.fallbacks
            self.explanation.graph_breaks += filter(None, [graph_break(module)])
            self.explanation.flops.include(traced.job.flops or Flops())
            self.explanation.activation_bytes += traced.saved_bytes
            state = {formal.name: x for formal, x in zip(job.convention.inputs, args) if formal.is_state}
            self.explanation.memory.add_call(job.footprints, has_saved_tensor_hooks(), state)
            evaluate = Evaluator(module.graph, known)
            boundaries = map(job.sharded_outputs.get, itertools.count())
            results = [self._output(*x, evaluate) for x in zip(outputs, examples, boundaries)]
            self._packings |= {id(results[number]): packing for number, packing in packings.items()}
            return job.convention.with_views(args, results)

        return run

    def _shared(
        self, search: Search, job: Job, args: Sequence[Any]
    ) -> tuple[_Trace, list[Any], dict[int, Packing]] | None:
        """The graph on a prefix tree, its known inputs, and its packed outputs."""
        packings = {number: self._packings[id(x)] for number, x in enumerate(args) if id(x) in self._packings}
        if not (tokens := search.tokens(args, packings)):
            return None
        given = with_extra_inputs(args, job.convention)
        known = list(map(self._known, given))

        def read(number: int) -> Any:
            if known[number] is None:
                raise CannotShare("the values of an input are unknown in a dry run")
            return known[number]

        try:
            request, findings = search.run(given, packings, read)
            traced, tree = search.variants.compiled(request, findings, _trace), request.tree
        except CannotShare as reason:
            self.explanation.prefixes.append(Prefixes(tokens, tokens, str(reason)))
            return None
        self.explanation.prefixes.append(Prefixes(tokens, tree.size))
        outputs = {number: Packing(tree, dims) for number, dims in findings.outputs.items()}
        return traced, [*known, *tree.inputs], outputs

    def _output(self, node: Node, fake: Any, boundary: BoundaryShard | None, evaluate: Evaluator) -> Any:
        if not isinstance(fake, Tensor):
            return hint(fake)
        known = None if fake.is_floating_point() else evaluate(node)

        def zeros(shape: Sequence[int]) -> Tensor:
            return torch.zeros((), dtype=fake.dtype, device=fake.device).expand(list(map(hint, shape)))

        tensor = zeros(fake.shape) if known is None else known.to(fake.device)
        if boundary:
            local = zeros(boundary.shard(boundary.length(tensor), self.group.size).shape(tensor.shape, 0))
            tensor = ShardedTensor(Contents(local, boundary, self.group, "", None, gathered=tensor), tensor.shape)
        return self._stand_in(tensor.requires_grad_(fake.requires_grad), known)

    def _account(self, graph: Graph, evaluate: Evaluator) -> None:
        explanation, ranks = self.explanation, self.group.size
        for node, backwards in attention_calls(graph):
            named = arguments(node)
            spec, group = Spec.from_text(named["spec"]), self.group if named["group"] else Group()
            given = values(
                [named[name] for name in ("q", "k", "v", "operands", "scalars", "spec", "q_layout", "kv_layout")]
            )
            call = attention_ops.describe(*given, group=group)  # type: ignore[misc]
            call = call._replace(device=torch.device("cpu"))
            explanation.memory.length = max(explanation.memory.length, call.q_length)
            needed = attention_ops.mask_operands(spec)
            operands = [evaluate(x) if i in needed else None for i, x in enumerate(named["operands"])]
            operands = [x if x is None else x.cpu() for x in operands]
            key = call, digest.names_of([x for x in operands if x is not None])
            if key not in self._plans:
                self._plans[key] = Plan(call, operands)
            plan = self._plans[key]
            sent = (plan.cost.forward_bytes + sum(backward_bytes(x, plan) for x in backwards)) * len(plan.head_groups)
            explanation.other_bytes += listed_bytes(call, given[1], len(backwards))
            flops = attention_ops.flops_per_product(call, plan, given[3]) * (PRODUCTS if backwards else 2)
            explanation.flops.add(flops, None if attention_ops.is_shared(call) else source_line(node))
            is_exact = all(operands[i] is not None for i in needed)
            explanation.attention.append(AttentionReport.of(source_line(node), plan, sent, is_exact, ranks))
        for node in graph.nodes:
            if node.target is ops.start_sum or (node.target is ops.all_reduce and node.args[1] == "sum"):
                explanation.reduced_bytes += reduced_bytes(node)
            elif node.target in ops.COLLECTIVES and node.target is not ops.finish_sum:
                explanation.other_bytes += moved_bytes(node, self.group, evaluate)
            elif node.target in RECURRENCE and arguments(node)["group"]:
                explanation.other_bytes += state_bytes(node) * (ranks - 1)


def _off_meta(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Trace on fake CPU tensors. On the meta device, some ops lose their derivative."""
    fake_mode, meta, cpu = detect_fake_mode(inputs), torch.device("meta"), torch.device("cpu")

    def moved(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_meta:
            with fake_mode:
                like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=cpu)
                return like.requires_grad_(x.requires_grad).clone()
        return cpu if isinstance(x, torch.device | str) and x in (meta, "meta") else x

    for node in all_nodes(module):
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
    for each in module.modules():
        each.recompile()
    return list(map(moved, inputs))


def _saved_bytes(joint: Graph) -> int:
    """What AOTAutograd's partitioner would keep for the backward pass, apart from the graph's inputs."""
    saved = saved_for_backward(joint)
    on_device = (x for x in saved if is_tensor(x) and producer_of(x)[0].target not in ops.OFFLOADS)
    return sum(map(size_in_bytes, on_device))
