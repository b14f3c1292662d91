"""Inserts FX nodes with their fake values, in Dynamo's graphs and in ATen graphs alike."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer

from cp_compile.compat.dynamo import INHERITED_META
from cp_compile.compat.sizes import ROUNDINGS, apply_sympy
from cp_compile.compat.tensors import enable_python_dispatcher, fake_mode_of, storage_id
from cp_compile.ir.sizes import Size, as_sympy, dim_order, inverse_order, same, same_shape
from cp_compile.passes.nodes import aten, is_tensor, prims, value, values


def fake_like(x: Tensor, fake_mode: Any) -> Tensor:
    with fake_mode:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def trace(function: Callable[..., Any], inputs: Sequence[Any], fake_mode: Any, **options: Any) -> GraphModule:
    """The ATen graph of `function` on fresh tensors like `inputs`, which may also hold sizes."""
    with fake_mode, enable_python_dispatcher():
        fresh = [fake_like(x, fake_mode) if isinstance(x, Tensor) else x for x in inputs]
        with torch.no_grad():
            return make_fx(function, **options)(*fresh)


class Builder:
    """Inserts nodes with their fake values. Arguments may hold SymInts, which become nodes too."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        is_aten = any("val" in node.meta for node in graph.nodes)
        self._key = "val" if is_aten else "example_value"
        tensors = (value(node) for node in graph.nodes if is_tensor(node))
        self._fake_mode = fake_mode_of(next(tensors))
        self._sizes: dict[sympy.Expr, Node] = {}
        self._source: Node | None = None

    @contextlib.contextmanager
    def before(self, place: Node, source: Node | None = None) -> Iterator[Builder]:
        """New nodes go ahead of `place`, on behalf of `source`. Places must come in graph order."""
        outer, self._source = self._source, source or place
        with self.graph.inserting_before(place):
            yield self
        self._source = outer

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        args, kwargs = self.sizes((args, kwargs))
        node = self.graph.call_function(op, args, kwargs)
        assert self._source is not None
        node.meta = {key: self._source.meta[key] for key in INHERITED_META if key in self._source.meta}
        with self._fake_mode, enable_python_dispatcher(), torch.set_grad_enabled(self._key != "val"):
            node.meta[self._key] = op(*values(args), **values(kwargs))
        return node

    def item(self, results: Node, index: int) -> Node:
        return self(operator.getitem, results, index)

    def sizes(self, args: Any) -> Any:
        """`args` with a node for each SymInt."""
        return torch.fx.node.map_aggregate(
            args, lambda x: self._size(as_sympy(x)) if isinstance(x, torch.SymInt) else x
        )

    def replace_size(self, query: Node) -> None:
        """Have the readers of a tensor's size do without the tensor."""
        size = self.sizes(value(query))
        if size is not query:
            for user in list(query.users):
                user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda x: size if x is query else x)
            self.graph.erase_node(query)

    def _size(self, size: Any) -> Any:
        """The node or the number for a sympy expression. It reads only the expression's symbols."""
        if isinstance(size, int) or size.is_number:
            return int(size) if isinstance(size, int | sympy.Integer) else float(size)
        if size not in self._sizes:
            self._sizes[size] = self._find(size) if size.is_Symbol else self._compute(size)
        return self._sizes[size]

    def _compute(self, size: sympy.Expr) -> Node:
        operands = list(map(self._size, size.args))
        if size.func in ROUNDINGS:
            return self(ROUNDINGS[size.func], *operands)
        tracer = _SizeTracer(self)
        return apply_sympy(size, torch.fx.map_arg(operands, lambda node: Proxy(node, tracer))).node

    def _find(self, size: sympy.Expr) -> Node:
        """The first node that is this size, or has it."""
        placeholders = self.graph.find_nodes(op="placeholder")
        for nodes in ([node for node in placeholders if not is_tensor(node)], self.graph.nodes):
            for node in nodes:
                fake = value(node)
                if isinstance(fake, torch.SymInt) and as_sympy(fake) == size:
                    return node
                if isinstance(fake, Tensor) and size in (shape := list(map(as_sympy, fake.shape))):
                    return self(aten.sym_size.int, node, shape.index(size))
        raise AssertionError(f"no node has the size {size}")

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        fake = value(x)
        if same_shape(fake.shape, shape):
            return x
        with self._fake_mode, enable_python_dispatcher():
            is_static = all(isinstance(size, int) for size in (*fake.shape, *fake.stride()))
            is_view = is_static and fake.is_contiguous()
            is_view = is_view or storage_id(fake.reshape(shape)) == storage_id(fake)
        return self(aten.view.default, x if is_view else self.contiguous(x), list(shape))

    def contiguous(self, x: Node) -> Node:
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def pad(self, x: Node, dim: int, before: Size, after: Size) -> Node:
        """With zeros."""
        if same(before, 0) and same(after, 0):
            return x
        return self(aten.constant_pad_nd.default, x, [0, 0] * (value(x).ndim - 1 - dim) + [before, after], 0)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if value(x).dtype == dtype:
            return x
        return self(prims.convert_element_type.default if self._key == "val" else aten.to.dtype, x, dtype)

    def ordered_like(self, x: Node, model: Tensor) -> Node:
        """`x` with `model`'s order in memory, so that every view of `model` works on it."""
        order = dim_order(model)
        wide = [dim for dim in order if not same(model.shape[dim], 1)]
        if wide == [dim for dim in dim_order(value(x)) if dim in wide]:
            return x
        return self(aten.permute.default, self.contiguous(self(aten.permute.default, x, order)), inverse_order(order))

    def iota(self, length: Size, device: torch.device) -> Node:
        return self(prims.iota.default, length, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False)

    def full(self, shape: Sequence[Size], fill: float, like: Tensor, dtype: torch.dtype | None = None) -> Node:
        return self(aten.full.default, list(shape), fill, dtype=dtype or like.dtype, device=like.device)

    def inline(self, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Insert the ATen ops that `function` runs. `inputs` is a pytree with nodes in it."""
        nodes: dict[Node, None] = {}
        torch.fx.map_arg(inputs, nodes.setdefault)

        def flat(*fakes: Any) -> Any:
            return function(*torch.fx.map_arg(inputs, dict(zip(nodes, fakes)).__getitem__))

        traced = trace(flat, [value(node) for node in nodes], self._fake_mode, **options).graph
        traced.eliminate_dead_code()
        copies = dict(zip(traced.find_nodes(op="placeholder"), nodes))
        for node in traced.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "call_function":
                copies[node] = self(node.target, *args, **kwargs)
        return args[0]


class _SizeTracer(GraphAppendingTracer):
    """Has arithmetic on proxies of sizes go through a builder."""

    def __init__(self, build: Builder) -> None:
        super().__init__(build.graph)
        self._build = build

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any) -> Node:
        return self._build(target, *args, **kwargs)
