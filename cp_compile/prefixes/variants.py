"""Makes from one of Dynamo's graphs the one that runs on a prefix tree. That happens when a batch first needs it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.comm.agreement import fingerprint
from cp_compile.compat.dynamo import copied_module, extra_input
from cp_compile.compat.retracing import Retracing, is_data_dependent, places_of_symbols
from cp_compile.compat.tensors import is_fake, is_foreign_subclass
from cp_compile.ir.convention import BoundaryShard, Form, Input, ShardOutput, TokenDims
from cp_compile.ir.sizes import as_sympy, dim_order, same
from cp_compile.passes import aot, pipeline
from cp_compile.passes.aliasing import unshared_outputs
from cp_compile.passes.job import Job
from cp_compile.passes.masks.lists import list_keys
from cp_compile.passes.nodes import all_nodes, aten, is_dense, is_tensor, name_of, outputs_of, set_output, value
from cp_compile.passes.prefixes.analysis import CannotShare, Proof, TreeInputs
from cp_compile.passes.prefixes.keys import Keys
from cp_compile.passes.prefixes.packing import heavy_nodes
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.runtime.prefix_tree import PrefixTree
from cp_compile.runtime.warnings import warn_once

_TREE = "the number of nodes"
#: The values of its Python floats for which a graph is compiled. Unlike guards, they are the same on all ranks.
_MOST_FLOATS = 4


class Request(NamedTuple):
    """A call that is to run on a tree."""

    #: Dynamo's inputs, and then the convention's extra ones.
    args: Sequence[Any]
    tree: PrefixTree
    #: An input that has the rows and the tokens.
    source: tuple[int, TokenDims]
    #: The inputs that are passed packed.
    packed: Mapping[int, TokenDims]


class Findings(NamedTuple):
    keys: Keys
    #: The outputs that leave packed.
    outputs: dict[int, TokenDims]


class _Variant(NamedTuple):
    retracing: Retracing
    floats: tuple[float, ...]
    #: Or else why there is none.
    result: Any


class Variants:
    def __init__(self, job: Job) -> None:
        """`job` has been through the passes before autograd."""
        graph = job.module.graph
        inputs = graph.find_nodes(op="placeholder")
        self._job = copy.copy(job)
        self._job.module, self._job.inputs = copied_module(job.module), []  # which keeps no real tensor alive
        #: As the caller sees each input, and as the graph does.
        self._examples = list(map(value, inputs))
        self._formals = [given if is_fake(given) else x for x, given in zip(self._examples, job.inputs)]
        self._symbols = places_of_symbols(self._examples)
        self._floats = [inputs.index(node.args[0]) for node in graph.nodes if _reads_float(node)]
        self._candidates = _may_leave_packed(job)
        self._made: dict[Any, list[_Variant]] = {}

    def findings(self, request: Request) -> Findings:
        return self._find(request, "findings", self._analyse)

    def compiled(self, request: Request, findings: Findings, compile_job: Callable[[Job], Any]) -> Any:
        def make(job: Job) -> Any:
            _pack_outputs(job, findings.outputs)
            job.prefix_keys = findings.keys.signature
            return compile_job(job)

        return self._find(request, (*findings.outputs.items(), *findings.keys.signature), make)

    def _find(self, request: Request, kind: Any, make: Callable[[Job], Any]) -> Any:
        args = request.args
        sizes = {symbol: read(args[number]) for symbol, (number, read) in self._symbols.items()}
        sizes[_TREE] = request.tree.size
        key = kind, request.source, *request.packed.items()
        variants, floats = self._made.setdefault(key, []), tuple(float(args[number]) for number in self._floats)
        found = next((x for x in variants if x.floats == floats and x.retracing.holds(sizes)), None)
        if found is None:
            if len({x.floats for x in variants} - {floats}) >= _MOST_FLOATS:
                raise CannotShare("a Python float among the inputs keeps changing")
            retracing = Retracing(sizes, is_static=self._job.is_dry_run)
            with retracing.tracing():
                try:
                    result = make(self._job_for(request, retracing))
                except CannotShare as reason:
                    result = str(reason)
                except Exception as error:  # the plain graph is there, and gives the same result
                    if self._job.settings.strict:
                        raise
                    result = f"the graph for shared prefixes did not compile: {error!r}"
                    warn_once(f"{result}. Each row is computed in full. Please report this.")
                retracing.settle()
            variants.append(found := _Variant(retracing, floats, result))
        if isinstance(found.result, str):
            raise CannotShare(found.result)
        return found.result

    def _job_for(self, request: Request, retracing: Retracing) -> Job:
        """Its graph takes the tree and the packed inputs."""
        old, module = self._job, copied_module(self._job.module)
        if any(x.is_written for x in old.convention.inputs):
            raise CannotShare("the graph writes to an input")
        _fix_floats(module.graph, request.args)
        has_dynamic_wrapper = any(_is_dynamic_wrapper(x) for x in self._examples)
        if has_dynamic_wrapper or any(map(is_data_dependent, all_nodes(module))):
            raise CannotShare("a size depends on the data, or is a symbolic one of a DTensor")
        job = copy.copy(old)
        job.flops = None if job.is_dry_run else job.flops
        job.module, job.program = module, fingerprint((old.program, "packed", *request.packed))
        job.inputs = list(map(retracing.like, self._formals, request.args))
        extras = [Input(f"number {i} of the extra ones") for i in range(len(old.convention.extra_inputs))]
        inputs = [*old.convention.inputs, *extras, *(Input(f"prefix tree ({x})") for x in TreeInputs._fields)]
        job.convention = dataclasses.replace(old.convention, inputs=inputs, extra_inputs=[], views={}, output_keys={})
        number, dims = request.source
        size, shape = retracing.sizes[_TREE], [retracing.size(self._examples[number].shape[dim]) for dim in dims]
        job.inputs += [size, *(retracing.empty(each, request.tree.nodes) for each in (shape, [size], [size]))]
        graph = module.graph
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for name, example in zip(TreeInputs._fields, job.inputs[-4:]):
                extra_input(graph, f"tree_{name}", example)
        for number, dims in request.packed.items():
            _take_packed(job, number, dims, retracing, self._examples[number])
        module.recompile()
        return job

    def _analyse(self, job: Job) -> Findings:
        """A trace of the forward pass alone."""
        graph, found = job.module.graph, []
        outputs = outputs_of(graph)
        with graph.inserting_before(graph.output_node()):
            for number in self._candidates:
                set_output(graph, number, graph.call_function(ops.probe, (_before_sharding(outputs[number]), number)))
            for number, x in enumerate(outputs_of(graph)):
                if is_tensor(outputs[number]) or number in job.convention.shards:
                    set_output(graph, number, graph.call_method("detach", (x,)))
        job.module.recompile()

        def look(joint: Graph) -> None:
            pipeline.run_after_autograd(joint, job, until=list_keys)
            proof = Proof(joint, job)
            heavy, packed = heavy_nodes(joint, proof), {}
            for x, number in (node.args for node in joint.find_nodes(op="call_function", target=ops.probe)):
                producer, dims = producer_of(x)[0], proof.axes.held(x).dims
                if dims and (producer in heavy or (producer in proof.shared and number in job.trained_outputs)):
                    packed[number] = dims
            if not (heavy or packed):
                raise CannotShare("the graph has no work that rows could share")
            found.append(Findings(Keys(joint, proof), packed))

        aot.inspect(job.module, job.inputs, look)
        return found[0]


def _is_dynamic_wrapper(x: Any) -> bool:
    return isinstance(x, Tensor) and is_foreign_subclass(x) and not isinstance(as_sympy(x.numel()), int)


def _reads_float(node: Node) -> bool:
    """Dynamo passes a Python float that may change as a tensor."""
    is_float = isinstance(value(node), torch.SymFloat) and value(node).node.has_hint()
    return is_float and name_of(node) == "item" and node.args[0].op == "placeholder"


def _fix_floats(graph: Graph, args: Sequence[Any]) -> None:
    inputs = graph.find_nodes(op="placeholder")
    for node in list(filter(_reads_float, graph.nodes)):
        node.op, node.target, node.args, node.meta = (
            "call_function",
            float,
            (float(args[inputs.index(node.args[0])]),),
            {},
        )


def _before_sharding(output: Node) -> Node:
    return output.args[0] if output.target is ops.to_local else output


def _may_leave_packed(job: Job) -> list[int]:
    outputs = list(map(_before_sharding, outputs_of(job.module.graph)))
    numbers = {*job.convention.shards, *unshared_outputs(job.module.graph)} - set(job.convention.masks)
    fakes = {number: value(outputs[number]) for number in sorted(numbers) if number < job.convention.output_count}
    return [i for i, x in fakes.items() if x.is_floating_point() and _is_row_major(x) and not job.gathers_outputs]


def _is_row_major(x: Tensor) -> bool:
    return is_dense(x) and all(a < b for a, b in itertools.pairwise(d for d in dim_order(x) if not same(x.shape[d], 1)))


def _tree_sizes(graph: Graph) -> list[Node]:
    """The rows, the length and the number of nodes."""
    tree = TreeInputs.of(graph)
    return [*(graph.call_function(aten.sym_size.int, (tree.nodes, dim)) for dim in range(2)), tree.size]


def _take_packed(job: Job, number: int, dims: TokenDims, retracing: Retracing, example: Tensor) -> None:
    graph, group, size = job.module.graph, job.group, retracing.sizes[_TREE]
    node = graph.find_nodes(op="placeholder")[number]
    shape = dims.shape(list(map(retracing.size, example.shape)), 1, size)
    if job.convention.inputs[number].form is Form.SHARD:
        (node,) = node.users
        node.args = (node.args[0], dims.sequence, 1, TreeInputs.of(graph).size, group.size, group.rank)
        shape = BoundaryShard(dims.sequence).shard(size, group.size).shape(shape, group.rank)
    job.inputs[number], readers = retracing.empty(shape, job.inputs[number]), list(node.users)
    with graph.inserting_before(next(x for x in graph.nodes if x > node and x.op != "placeholder")):
        rows = graph.call_function(ops.unpack_rows, (node, list(dims), *_tree_sizes(graph)))
    for reader in readers:
        reader.replace_input_with(node, rows)


def _pack_outputs(job: Job, outputs: Mapping[int, TokenDims]) -> None:
    graph, group, shards = job.module.graph, job.group, dict(job.convention.shards)
    with graph.inserting_before(graph.output_node()):
        for number, dims in outputs.items():
            rows, sizes = _before_sharding(outputs_of(graph)[number]), _tree_sizes(graph)
            node = graph.call_function(ops.pack_rows, (rows, list(dims), *sizes))
            if number in shards:
                node = graph.call_function(ops.to_local, (node, dims.sequence, 1, sizes[-1], group.size, group.rank))
                empty = graph.call_function(aten.empty.memory_format, ([sizes[-1], 1, 0],), {"device": "cpu"})
                shards[number] = ShardOutput(dims.sequence, set_output(graph, shards[number].sizes, empty), False)
            set_output(graph, number, node)
    job.convention.shards = shards
    job.module.recompile()
