"""Folds the ops that build attention's masks and biases into its score function."""

import dataclasses

from torch.fx import Graph, Node

from cp_compile.ir import expr
from cp_compile.ir.expr import Expr
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import attention_calls
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.masks.lifter import Index, Lifter, Opaque
from cp_compile.passes.nodes import arguments, aten, view_source


class _MaskLifter(Lifter):
    """Looks back through whatever is indexed by both query and key.

    A vector over one of them is cheap to keep, so it is only replaced by a formula that reads nothing.
    """

    def __init__(self, keep: set[Node]) -> None:
        super().__init__()
        self.keep = keep

    def _read(self, node: Node, index: Index) -> Expr:
        if node not in self.keep:
            try:
                entry = self.translate(node, index)
            except Opaque:
                return self.load(node, index)
            if expr.is_square(*index) or not expr.loads(entry) or getattr(node.target, "is_view", False):
                return entry
        return self.load(node, index)


def lift_masks(graph: Graph, job: Job) -> None:
    """After this pass nothing reads a mask that has a formula, so the square is never built."""
    build = Builder(graph)
    mutated = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for forward, backwards in attention_calls(graph):
        named = arguments(forward)
        spec, operands = Spec.from_text(named["spec"]), list(named["operands"])
        # Tracing drops detach() and idle casts, so two operands can be one node. Each needs its own gradient.
        with build.before(forward):
            for i in sorted({i for node in backwards for i in arguments(node)["wanted"]}):
                operands[i] = build(aten.alias.default, operands[i])
        wanted = [operands[i] for node in backwards for i in arguments(node)["wanted"]]
        lifter = _MaskLifter(keep=set(wanted))

        def inline(node: Expr, args: list[Expr]) -> Expr | None:
            if node.op == "scalar":
                return lifter.number(named["scalars"][node.value])  # noqa: B023
            if node.op == "load":
                operand = operands[node.value]  # noqa: B023
                return expr.cast(lifter.look_up(operand, args), node.dtype)  # noqa: B023
            return None

        score, tensors, sizes = lifter.collect(expr.rewrite(spec.score, inline))
        if not set(wanted) <= set(tensors) or (backwards and mutated & set(map(view_source, tensors))):
            continue  # the backward pass could not do without the old operands
        with build.before(forward):
            changes = {"operands": tensors, "scalars": build.sizes(sizes)}
        changes["spec"] = dataclasses.replace(spec, score=score).to_text()
        for node in (forward, *backwards):
            named = arguments(node)
            if node is not forward:
                named["wanted"] = [tensors.index(operands[i]) for i in named["wanted"]]
            node.args, node.kwargs = tuple((named | changes).values()), {}
    graph.eliminate_dead_code()
