"""Lifts score functions out of a Dynamo graph.

Whatever carries a gradient must be lifted here, before autograd gives it a square gradient. The rest
is left as an operand, for the pass that lifts masks from the simpler joint graph.
"""

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import Node

from cp_compile.compat.inductor import select_decomp_table
from cp_compile.compat.tensors import fake_mode_of, is_foreign_subclass, write_count
from cp_compile.ir import expr
from cp_compile.ir.expr import Expr
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.passes.aliasing import has_hidden_writes, is_pristine
from cp_compile.passes.builder import Builder, trace
from cp_compile.passes.masks.lifter import Index, Lifter, Opaque
from cp_compile.passes.nodes import aten, is_tensor, name_of, value

_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}


def _is_in_place(node: Node) -> bool:
    name = name_of(node)
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))


def latest(node: Node, reader: Node) -> Node:
    """The node whose value `reader` sees: the last one before it to have updated `node` in place."""
    updates = [user for user in node.users if _is_in_place(user) and user.args[0] is node and user < reader]
    return max((latest(update, reader) for update in updates), default=node)


def is_traceable(node: Node) -> bool:
    """Whether `latest` knows of every write to the node's storage."""

    def updates(x: Node) -> int:
        return sum(1 + updates(user) for user in x.users if _is_in_place(user) and user.args[0] is x)

    root = node
    while _is_in_place(root):
        root = root.args[0]
    return write_count(value(node)) == updates(root) and not has_hidden_writes(node)


class ScoreLifter(Lifter):
    """Expands one Dynamo node at a time into ATen ops, and translates those."""

    def __init__(self, build: Builder, dtype: torch.dtype) -> None:
        super().__init__()
        self.build, self.dtype = build, dtype
        self.score = expr.var("score", statistics_dtype(dtype))
        #: Nodes with a meaning of their own, such as the raw scores.
        self.known: dict[Node, Callable[[Index], Expr]] = {}
        #: Nodes that must be lifted, or else there is no match.
        self.required: Container[Node] = ()
        self._stand_ins: dict[Node, tuple[Node, Node]] = {}
        self._expansions: dict[Node, Node] = {}

    def as_read(self, node: Node, reader: Node) -> Node:
        """`node` as `reader` sees it: before any later write, and with no gradient if `reader` passes none on."""
        with self.build.before(reader):
            if value(node).requires_grad and is_tensor(reader) and not value(reader).requires_grad:
                node = self.build(aten.detach.default, node)
            return node if is_pristine(node) else self.build(aten.clone.default, node)

    def operand(self, node: Node, reader: Node, index: Index) -> Expr:
        """The entry of one of `reader`'s operands."""
        node = latest(node, reader)
        if node in self.known:
            return self.known[node](index)
        if node in self.required or self._expands(node, reader, index):
            try:
                return expr.cast(self.at(self._expand(node), index), value(node).dtype)
            except Opaque:
                if node in self.required:
                    raise
        return self.load(self.as_read(node, reader), index)

    def _expands(self, node: Node, reader: Node, index: Index) -> bool:
        is_cut = is_tensor(reader) and not value(reader).requires_grad
        return expr.is_square(*index) and value(node).requires_grad and not is_cut

    def _read(self, node: Node, index: Index) -> Expr:
        if node in self._stand_ins:
            return self.operand(*self._stand_ins[node], index)
        return self.translate(node, index)

    def _expand(self, node: Node) -> Node:
        """The node's value in a small ATen graph, whose placeholders stand for the node's operands."""
        if node not in self._expansions:
            inputs = node.all_input_nodes
            kinds = torch.Tensor | torch.SymInt | torch.SymFloat | int | float
            if not name_of(node) or not is_traceable(node) or not all(isinstance(value(x), kinds) for x in inputs):
                raise Opaque
            tensors = [x for x in inputs if is_tensor(x)]
            if any(is_foreign_subclass(value(x)) for x in tensors):
                raise Opaque

            def run(*fakes: Any) -> Any:
                given = {x: float(value(x)) if isinstance(value(x), torch.SymFloat) else value(x) for x in inputs}
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), (given | dict(zip(traced, fakes))).get)
                return _out_of_place(node)(*args, **kwargs)

            traced = [x for x in inputs if isinstance(value(x), torch.Tensor | torch.SymInt)]
            table = select_decomp_table()
            graph = trace(run, [value(x) for x in traced], fake_mode_of(value(node)), decomposition_table=table).graph
            self._stand_ins |= {new: (old, node) for new, old in zip(graph.find_nodes(op="placeholder"), traced)}
            self._expansions[node] = graph.output_node().args[0]
        return self._expansions[node]


def _index_by_scalars(x: torch.Tensor, key: Any) -> torch.Tensor:
    """``x[key]`` as a look-up. Python's indexing would read each scalar tensor's value."""
    key = key if isinstance(key, tuple | list) else [key]
    if not all(isinstance(i, torch.Tensor | int | torch.SymInt) for i in key):
        raise Opaque
    return aten.index.Tensor(
        x, [i if isinstance(i, torch.Tensor) else x.new_full((), i, dtype=torch.int64) for i in key]
    )


def _out_of_place(node: Node) -> Callable[..., Any]:
    name = name_of(node)
    if name in _AUGMENTED:
        return getattr(operator, _AUGMENTED[name])
    if name == "getitem" and any(is_tensor(x) and value(x).ndim == 0 for x in node.all_input_nodes[1:]):
        return _index_by_scalars
    if _is_in_place(node):
        name = name[:-1]
        if not hasattr(torch.Tensor, name):
            raise Opaque
    elif callable(node.target):
        return node.target
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
