"""``explain``: the plan for any number of ranks, made in one process with no activations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cp_compile import collectives, compiler, ops
from cp_compile import options as settings_module
from cp_compile import torch_internals as internals
from cp_compile.attention import digest
from cp_compile.attention import ops as attention_ops
from cp_compile.attention.plan import Plan
from cp_compile.attention.spec import Spec
from cp_compile.collectives import Group
from cp_compile.job import Job, all_nodes, device_of, settings_for
from cp_compile.layout import Shard
from cp_compile.passes import boundaries
from cp_compile.passes.masks import attention_calls
from cp_compile.passes.nodes import arguments, is_tensor, source_line, value, values
from cp_compile.passes.propagate import size_in_bytes
from cp_compile.report import AttentionReport, Explanation
from cp_compile.sharded import Contents, ShardedTensor
from cp_compile.shuffle import Shuffle
from cp_compile.torch_internals import pytree

_ACCELERATORS_PER_NODE = 8
#: The largest tensor that is really computed, to learn a mask's values.
_MOST_ENTRIES = 1 << 28


def explain(
    model: Callable[..., Any], *args: Any, world_size: int, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """What ``torch.compile(model, backend="cp", options=options)(*args, **kwargs)`` would do on `world_size` ranks.

    The model may be on the meta device. Give it real token ids, positions and padding masks even then:
    their values decide which tiles are skipped.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"cp_compile.explain: world_size is {world_size!r}, but must be a positive whole number.")
    survey = _Survey(world_size, settings_module.parse(options or {}))
    model = internals.uncompiled(model)
    if isinstance(model, torch.nn.Module) and any(x.is_meta for x in model.parameters()):
        args, kwargs = pytree.tree_map_only(Tensor, survey.to_meta, (args, kwargs))

    def call() -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # its own cache, which goes with it
    with internals.unlimited_recompiles():
        torch.compile(call, backend=survey.backend, dynamic=False)()
    return survey.explanation


class _Survey:
    """A backend that plans each graph, and returns stand-ins for its outputs."""

    def __init__(self, world_size: int, options: dict[str, Any]) -> None:
        self.group, self.options = Group("explain", 0, world_size) if world_size > 1 else Group(), options
        self.explanation = Explanation(world_size)
        #: The values behind stand-ins, or None if they are unknown, each with the stand-in to keep its id.
        self._values: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._plans: dict[Any, Plan] = {}

    def to_meta(self, x: Tensor) -> Tensor:
        return self._stand_in(torch.empty_like(x, device="meta").requires_grad_(x.requires_grad), self._known(x))

    def _stand_in(self, x: Tensor, known: Tensor | None) -> Tensor:
        self._values[id(x)] = x, known
        return x

    def _known(self, x: Any) -> Any:
        if id(x) in self._values:
            return self._values[id(x)][1]
        if isinstance(x, Tensor):
            return None if x.is_meta or internals.is_wrapper(x) else x.detach()
        return x

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        settings = settings_for(module, self.options)
        on_cpu = device_of(module.graph).type == "cpu"
        job = Job(module, list(inputs), settings, self.group, self.group.size if on_cpu else _ACCELERATORS_PER_NODE)
        outputs = boundaries.outputs_of(module.graph)
        examples = [job.heads[i].example if i in job.heads else value(x) for i, x in enumerate(outputs)]
        found: dict[str, Any] = {}

        def look(joint: Graph) -> None:
            pipeline = job.pipeline()
            pipeline.run(joint)
            found.update(graph=joint, edges=pipeline.edges, fallbacks=pipeline.fallbacks, saved=_saved_bytes(joint))

        with boundaries.probed_outputs(module):
            compiler.inspect(module, _off_meta(module, job.inputs), look)

        @torch.compiler.disable
        def run(*args: Any) -> list[Any]:
            known = list(map(self._known, args))
            self._account(found["graph"], _Evaluator(found["graph"], known))
            self.explanation.fallbacks += found["fallbacks"]
            self.explanation.activation_bytes += found["saved"]
            evaluate = _Evaluator(module.graph, known)
            edges = map(found["edges"].get, itertools.count())
            return [self._output(*each, evaluate) for each in zip(outputs, examples, edges)]

        return run

    def _output(self, node: Node, fake: Any, edge: boundaries.Edge | None, evaluate: _Evaluator) -> Any:
        if not isinstance(fake, Tensor):
            return internals.hint(fake)
        known = None if fake.is_floating_point() else evaluate(node)

        def zeros(shape: Sequence[int]) -> Tensor:
            return torch.zeros((), dtype=fake.dtype, device=fake.device).expand(list(map(internals.hint, shape)))

        whole = zeros(fake.shape) if known is None else known.to(fake.device)
        if edge:
            local = zeros(ops.edge_shard(*edge, edge.length(whole), self.group.size).shape(whole.shape, 0))
            whole = ShardedTensor(Contents(local, edge, self.group, "", 0.0, gathered=whole), whole.shape)
        return self._stand_in(whole.requires_grad_(fake.requires_grad), known)

    def _account(self, graph: Graph, evaluate: _Evaluator) -> None:
        explanation, ranks = self.explanation, self.group.size
        for node, backwards in attention_calls(graph):
            named = arguments(node)
            spec, group = Spec.from_text(named["spec"]), self.group if named["group"] else Group()
            given = values(
                [named[name] for name in ("q", "k", "v", "operands", "scalars", "spec", "q_layout", "kv_layout")]
            )
            call = attention_ops.describe(*given, group=group)  # type: ignore[misc]
            call = call._replace(device=torch.device("cpu"))
            needed = attention_ops.mask_operands(spec)
            operands = [evaluate(x) if i in needed else None for i, x in enumerate(named["operands"])]
            operands = [x if x is None else x.cpu() for x in operands]
            key = call, digest.names_of([x for x in operands if x is not None])
            if key not in self._plans:
                self._plans[key] = Plan(call, operands)
            plan = self._plans[key]
            sent = plan.cost.forward_bytes + sum(_backward_bytes(x, plan) for x in backwards)
            is_exact = all(operands[i] is not None for i in needed)
            explanation.attention.append(AttentionReport.of(source_line(node), plan, sent, is_exact, ranks))
        for node in graph.nodes:
            if node.target is ops.start_sum or (node.target is ops.all_reduce and node.args[1] == "sum"):
                explanation.reduced_bytes += _reduced_bytes(node)
            elif node.target in ops.COLLECTIVES and node.target is not ops.finish_sum:
                explanation.other_bytes += _moved_bytes(node, self.group, evaluate)


def _off_meta(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Trace on fake CPU tensors. On the meta device, some ops lose their derivative."""
    fake_mode, meta, cpu = internals.detect_fake_mode(inputs), torch.device("meta"), torch.device("cpu")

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


def _backward_bytes(node: Node, plan: Plan) -> np.ndarray:
    named = arguments(node)
    spec = plan.call.spec
    moving = [i for i in named["wanted"] if i in spec.row_operands]
    item_bytes = value(named["lse"]).element_size()
    row_bytes = sum(attention_ops.row_bytes(spec, i, value(named["operands"][i]), item_bytes) for i in moving)
    return plan.cost.backward_bytes(named["grad_lse"] is not None, row_bytes)


def _reduced_bytes(node: Node) -> int:
    return sum(x.numel() * collectives.reduced_dtype(x.dtype).itemsize for x in value(node)[:-1])


def _moved_bytes(node: Node, group: Group, evaluate: _Evaluator) -> np.ndarray:
    """What each rank sends for a collective other than attention and sums."""
    named, ranks = values(arguments(node)), group.size
    if node.target is ops.all_reduce:
        return np.full(ranks, _reduced_bytes(node) * (ranks - 1))
    fake, source = value(node.args[0]), Shard.decode(named.get("source") or named["shard"])
    layout, entry = source.layout, math.prod(fake.shape[: source.dim] + fake.shape[source.dim + 1 :])
    counts = np.zeros((ranks, ranks), np.int64)  # entries, as (sender, receiver)
    if node.target is ops.scan:
        counts += np.bincount(layout.owners, minlength=ranks)[:, None]
        fake = fake.new_empty((), dtype=collectives.reduced_dtype(fake.dtype))
    elif node.target is ops.gather:
        counts += [[layout.size(rank) * source.outer] for rank in range(ranks)]
    elif node.target is ops.reshard:
        for owner, taker, tokens in collectives.overlaps(layout, Shard.decode(named["target"]).layout):
            counts[owner, taker] += tokens * source.outer
    elif (index := evaluate(arguments(node)["index"])) is None:
        counts += len(named["index"]) // ranks**2
    else:
        counts = Shuffle(group, source, Shard.decode(named["target"]), index, named["is_padded"]).counts.numpy()
    sent = counts.sum(0 if node.target is ops.push else 1) - counts.diagonal()
    return sent * entry * fake.element_size()


def _saved_bytes(joint: Graph) -> int:
    """What AOTAutograd's partitioner would keep for the backward pass, apart from the graph's inputs."""
    saved = internals.saved_for_backward(joint)
    return sum(size_in_bytes(node) for node in saved if is_tensor(node))


class _Evaluator:
    """The real value of a node, on the CPU, if it is small and follows from known inputs. Otherwise None."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self._values = dict(itertools.zip_longest(graph.find_nodes(op="placeholder"), inputs))

    def __call__(self, wanted: Node) -> Any:
        needed = {wanted}
        for node in reversed(self._graph.nodes):
            if node in needed and node not in self._values:
                if self._is_cheap(node):
                    needed.update(node.all_input_nodes)
                else:
                    self._values[node] = None
        for node in self._graph.nodes:
            if node in needed and node not in self._values:
                known = all(self._values[x] is not None for x in node.all_input_nodes)
                self._values[node] = self._compute(node) if known else None
        return self._values[wanted]

    @staticmethod
    def _is_cheap(node: Node) -> bool:
        fakes = [x for x in pytree.tree_leaves(value(node)) if isinstance(x, Tensor)]
        is_small = all(internals.hint(x.numel()) <= _MOST_ENTRIES and not x.requires_grad for x in fakes)
        return (
            is_small
            and node.op.startswith("call_")
            and (node.target is ops.halo_index or "cp_compile" not in str(node.target))
        )

    def _compute(self, node: Node) -> Any:
        def on_cpu(x: Any) -> Any:
            x = self._values[x] if isinstance(x, Node) else x
            return torch.device("cpu") if isinstance(x, torch.device) else x.cpu() if isinstance(x, Tensor) else x

        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), on_cpu)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)
