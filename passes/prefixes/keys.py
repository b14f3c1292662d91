"""What rows must agree in to share their tokens, as a function of a graph's inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from cp_compile.attention.ops import attention
from cp_compile.attention.sparsity import Mask, Side
from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.group import Group
from cp_compile.compat.aot import input_number
from cp_compile.compat.tensors import real_tensors
from cp_compile.ir import expr
from cp_compile.ir.expr import FALSE, TRUE, Expr, Values
from cp_compile.ir.spec import Spec
from cp_compile.kernels.interface import TILE, Kind
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import arguments, aten, upstream, value
from cp_compile.passes.prefixes import masks
from cp_compile.passes.prefixes.analysis import Proof
from cp_compile.passes.prefixes.shapes import by_token


def signature(proof: Proof) -> list[str]:
    """It is the same for every trace of one graph."""
    sources = (upstream(x.graph, [x]) for x in proof.keys)
    return sorted(
        repr(
            sorted(
                str(input_number(x) if x.op == "placeholder" else x.target)
                for x in each
                if isinstance(value(x), Tensor)
            )
        )
        for each in sources
    )


class _Checks(NamedTuple):
    """Of one mask. See `masks`."""

    by_row: list[Expr]
    looks_ahead: Expr
    must_see: Expr
    heads: int


class Keys:
    """It adds dead nodes to the graph."""

    def __init__(self, graph: Graph, proof: Proof) -> None:
        self.signature = signature(proof)
        rows, length = proof.axes.sizes
        with Builder(graph).before(graph.output_node()) as build:
            tensors = [by_token(build, x, axes, rows, length) for x, axes in proof.keys.items()]
            tensors = [build(aten.unflatten.int, x, 0, [rows, length]) for x in tensors]
        self._masks: list[_Checks] = []
        arguments_of_masks: dict[Any, Any] = {}
        for node in graph.find_nodes(op="call_function", target=attention):
            named = arguments(node)
            score = Spec.from_text(named["spec"]).score
            read = masks.operands_read(score)
            operands = tuple(x if number in read else None for number, x in enumerate(named["operands"]))
            if (key := (score, operands, *named["scalars"])) not in arguments_of_masks:
                arguments_of_masks[key] = operands, named["scalars"]
                heads = int(value(named["q"]).shape[1])
                self._masks.append(_Checks(masks.by_row(score), masks.looks_ahead(score), masks.must_see(score), heads))
        self._compute, self.sources = _extracted(graph, (tensors, list(arguments_of_masks.values())))
        #: Graphs with the same keys have the same name.
        with real_tensors():
            self.name = (
                self._compute.code,
                repr(self._masks),
                fingerprint([x.tolist() for x in self._compute.buffers()]),
            )

    def __call__(self, inputs: Sequence[Any], nodes: Tensor, group: Group) -> list[Tensor] | str:
        """From the inputs that `sources` numbers: the keys, or else why the batch has no tree."""
        keys, given = self._compute(*inputs)
        keys, (rows, length) = list(keys), nodes.shape
        for checks, (operands, scalars) in zip(self._masks, given):
            if checks.looks_ahead is not FALSE or checks.must_see is not TRUE:
                on_host = [x if x is None else group.read(x) for x in operands]
                if fault := _fault(checks, Mask(TRUE, on_host, scalars, rows, checks.heads), length):
                    return f"the mask {fault}"
            b, q, h, kv = (torch.arange(size, device=nodes.device) for size in (rows, length, checks.heads, length))
            variables = {"b": b.view(-1, 1, 1, 1), "q": q.view(-1, 1, 1), "h": h.view(-1, 1)}
            for part in checks.by_row:
                values = Values(variables | {"kv": kv if expr.is_square(part) else variables["q"]}, operands, scalars)
                keys.append(values(part).expand(rows, length, -1, -1))
        return keys


def _fault(checks: _Checks, mask: Mask, length: int) -> str | None:
    with torch.device("cpu"):
        side = Side.of(torch.arange(length), [*range(0, length, TILE), length])
        ahead, seeing = (dataclasses.replace(mask, predicate=x) for x in (checks.looks_ahead, checks.must_see))
        if checks.looks_ahead is not FALSE and (ahead.classify(side, side) != Kind.EMPTY).any():
            return masks.LOOKS_AHEAD
        if checks.must_see is not TRUE and seeing.blind_rows(side, side).any():
            return "hides all keys of some query with a finite score, so that it attends to later tokens"
    return None


def _extracted(graph: Graph, results: Any) -> tuple[GraphModule, list[Any]]:
    """The function that gives `results`, and the numbers of the inputs that it takes."""
    ends: list[Node] = []
    torch.fx.map_arg(results, ends.append)
    extract, copies, sources = Graph(), {}, []
    for node in sorted(upstream(graph, ends)):
        if node.op == "placeholder":
            sources.append(input_number(node))
            copies[node] = extract.placeholder(f"input_{len(sources)}")
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = extract.create_node(node.op, node.target, args, kwargs)
    extract.output(torch.fx.map_arg(results, copies.__getitem__))
    return GraphModule(graph.owning_module, extract), sources
