"""Keeps a mask a formula where it crosses from one Dynamo graph to the next, as under DDP and FSDP2."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cp_compile.attention import masking
from cp_compile.compat.dynamo import ends_in_return, extra_input
from cp_compile.compat.tensors import fake_mode_of
from cp_compile.ir import expr
from cp_compile.ir.convention import MaskOutput
from cp_compile.ir.expr import Expr
from cp_compile.ir.sizes import nominal
from cp_compile.passes.aliasing import unshared_outputs
from cp_compile.passes.builder import Builder, fake_like
from cp_compile.passes.capture.scores import ScoreLifter
from cp_compile.passes.job import Job
from cp_compile.passes.masks.lifter import Index, Opaque
from cp_compile.passes.nodes import append_output, aten, set_output, value

#: A mask with a shorter side is not worth the trouble.
SHORTEST_SIDE = 256


class _SquareLifter(ScoreLifter):
    def _expands(self, node: Node, reader: Node, index: Index) -> bool:
        return expr.is_square(*index)


def _is_mask(entry: Expr, dtype: torch.dtype) -> bool:
    """Whether it hides some entries, and reads no square."""
    score = expr.var("score", entry.dtype)
    hides = dtype == torch.bool or masking.split(expr.apply("add", score, entry)).visible is not expr.TRUE
    return hides and not any(map(expr.is_square, expr.loads(entry)))


def return_formulas(graph: Graph, job: Job) -> None:
    """Wherever another graph may follow, return the operands of a mask's formula in the place of the mask."""
    is_last = ends_in_return(job.module) and not torch.is_grad_enabled()
    if job.settings.outputs == "full" or (job.settings.outputs == "auto" and is_last):
        return
    output = graph.output_node()
    for number, node in unshared_outputs(graph).items():
        fake = value(node)
        if not 2 <= fake.ndim <= 4 or fake.requires_grad or min(map(nominal, fake.shape[-2:])) < SHORTEST_SIDE:
            continue
        if not (fake.dtype == torch.bool or fake.is_floating_point()):
            continue
        with Builder(graph).before(output, node) as build:
            lifter = _SquareLifter(build, torch.float32)
            try:
                entry = lifter.operand(node, output, expr.VARIABLES[: fake.ndim][::-1])
            except Opaque:
                continue
            if not _is_mask(entry, fake.dtype):
                continue
            entry, tensors, sizes = lifter.collect(entry)
            entry = _scalars_as_loads(entry, len(tensors))
            # Copies, since the caller may write to what the mask was made from.
            operands = [build(aten.clone.default, build(aten.detach.default, x)) for x in tensors]
            operands += [build(aten.full.default, [1], x, dtype=torch.int64, device=fake.device) for x in sizes]
            hollow = build(aten.empty.memory_format, [*fake.shape, 0], dtype=fake.dtype, device=fake.device)
        set_output(graph, number, hollow)
        job.convention.masks[number] = MaskOutput(expr.to_text(entry), [append_output(graph, x) for x in operands])


def _scalars_as_loads(entry: Expr, first: int) -> Expr:
    return expr.rewrite(
        entry, lambda x, _: expr.load(first + x.value, [expr.const(0)], x.dtype) if x.op == "scalar" else None
    )


def take_formula(graph: Graph, placeholder: Node, text: str, operands: Sequence[Tensor]) -> None:
    """Compute an input from new last inputs like `operands`. The pass that lifts masks undoes that again."""
    readers, fake = list(placeholder.users), value(placeholder)
    with Builder(graph).before(next(node for node in graph.nodes if node.op != "placeholder")) as build:
        fakes = (fake_like(x, fake_mode_of(fake)) for x in operands)
        inputs = [extra_input(graph, f"{placeholder.name}_{i}", x) for i, x in enumerate(fakes)]
        like = build(aten.empty.memory_format, [0], dtype=fake.dtype, device=fake.device)
        mask = build.inline(lambda *args: expr.materialize(text, *args), inputs, like, build.sizes(list(fake.shape)))
    for reader in readers:
        reader.replace_input_with(placeholder, mask)
