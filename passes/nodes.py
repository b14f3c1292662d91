"""Reading FX nodes and making new ones, in Dynamo's graphs and in ATen graphs alike."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cp_compile import torch_internals as internals
from cp_compile.layout import Size, dim_order, formula
from cp_compile.torch_internals import size_functions

aten, prims = torch.ops.aten, torch.ops.prims

#: What a new node takes from the node it stands in for: its source line, pass and checkpoint policy.
_INHERITED = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "seq_nr", "custom"),
    *("partitioner_tag", "autograd_backward", "recompute", "ac_graph_id"),
)
SIZE_QUERIES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)
_SIZE_OPS: dict[Any, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    size_functions.FloorDiv: operator.floordiv,
    size_functions.CleanDiv: operator.floordiv,
    size_functions.Mod: operator.mod,
    size_functions.PythonMod: operator.mod,
    size_functions.Max: torch.sym_max,
    size_functions.Min: torch.sym_min,
}
_TORCH = str(Path(torch.__file__).parent)


def value(x: Any) -> Any:
    """The fake value of a node; anything else stands for itself."""
    if isinstance(x, Node):
        return x.meta["val"] if "val" in x.meta else x.meta.get("example_value")
    return x


def values(args: Any) -> Any:
    return torch.fx.map_arg(args, value)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(value(x), Tensor)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal at every length that the graph serves, by their formulas or by its guards."""
    if formula(a) == formula(b):
        return True
    is_symbolic = isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt)
    return is_symbolic and internals.hint(a) == internals.hint(b) and statically_known_true(a == b)


def nominal(size: Size) -> int:
    """A size for choosing between plans, with a typical length in the place of each symbol.

    The length at hand would not do: a rank that compiled at another one would choose otherwise.
    """
    found = formula(size)
    return (
        found if isinstance(found, int) else int(found.xreplace(dict.fromkeys(found.free_symbols, sympy.Integer(4096))))
    )


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def tensor_operands(node: Node) -> list[Node]:
    """In order, with repeats. An operand's place in this list is its slot."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return [x for x in found if is_tensor(x)]


def with_operands(node: Node, operands: Sequence[Node]) -> tuple[Any, Any]:
    """The node's args and kwargs with other tensors in its slots."""
    remaining = iter(operands)
    return torch.fx.map_arg((node.args, node.kwargs), lambda x: next(remaining) if is_tensor(x) else x)


def arguments(node: Node, op: Any = None) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    formal = internals.schema(op or node.target).arguments
    defaults = {arg.name: arg.default_value for arg in formal}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def packet(node: Node) -> Any:
    """The op without its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def view_source(node: Node) -> Node:
    """The ATen node that owns `node`'s storage."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def tangents(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def downstream(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def upstream(graph: Graph, ends: Iterable[Node]) -> set[Node]:
    found = set(ends)
    for node in reversed(graph.nodes):
        found.update(node.all_input_nodes if node in found else ())
    return found


def has_hidden_writes(node: Node) -> bool:
    """Whether a Dynamo graph reaches the node's storage through ``.data``, which counts no versions."""
    exposed = node.graph.find_nodes(op="call_function", target=internals.data_attribute)
    return any(internals.storage_id(value(x.args[0])) == internals.storage_id(value(node)) for x in exposed)


def is_pristine(node: Node) -> bool:
    """Whether nothing in a Dynamo graph writes to the node's storage."""
    return internals.version(value(node)) == 0 and not has_hidden_writes(node)


def is_dense(x: Tensor) -> bool:
    """Whether `x` is a permutation of a contiguous tensor."""
    step = 1
    for dim in reversed(dim_order(x)):
        if not same(x.shape[dim], 1) and internals.hint(x.stride(dim)) != step:
            return False
        step *= internals.hint(x.shape[dim])
    return True


def source_line(node: Node) -> str:
    """The innermost frame outside torch, as ``file:line (code)``."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return "{}:{} ({})".format(*frames[-1]) if frames else "an unknown line"


def fake_like(x: Tensor, fake_mode: Any) -> Tensor:
    with fake_mode:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def trace(function: Callable[..., Any], inputs: Sequence[Any], fake_mode: Any, **options: Any) -> GraphModule:
    """The ATen graph of `function` on fresh tensors like `inputs`, which may also hold sizes."""
    with fake_mode, internals.enable_python_dispatcher():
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
        self._fake_mode = internals.fake_mode_of(next(tensors))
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
        node.meta = {key: self._source.meta[key] for key in _INHERITED if key in self._source.meta}
        with self._fake_mode, internals.enable_python_dispatcher(), torch.set_grad_enabled(self._key != "val"):
            node.meta[self._key] = op(*values(args), **values(kwargs))
        return node

    def item(self, results: Node, index: int) -> Node:
        return self(operator.getitem, results, index)

    def sizes(self, args: Any) -> Any:
        """`args` with a node for each SymInt."""
        return torch.fx.node.map_aggregate(
            args, lambda x: self._formula(formula(x)) if isinstance(x, torch.SymInt) else x
        )

    def replace_size(self, query: Node) -> None:
        """Have the readers of a tensor's size do without the tensor."""
        size = self.sizes(value(query))
        if size is not query:
            for user in list(query.users):
                user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda x: size if x is query else x)
            self.graph.erase_node(query)

    def _formula(self, size: Any) -> Node | int:
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if size not in self._sizes:
            if type(size) in _SIZE_OPS:
                op = functools.partial(self, _SIZE_OPS[type(size)])
                self._sizes[size] = functools.reduce(op, map(self._formula, size.args))
            else:
                self._sizes[size] = self._find(size)
        return self._sizes[size]

    def _find(self, size: sympy.Expr) -> Node:
        """The first node that is this size, or has it."""
        placeholders = self.graph.find_nodes(op="placeholder")
        for nodes in ([node for node in placeholders if not is_tensor(node)], self.graph.nodes):
            for node in nodes:
                fake = value(node)
                if isinstance(fake, torch.SymInt) and formula(fake) == size:
                    return node
                if isinstance(fake, Tensor) and size in (shape := list(map(formula, fake.shape))):
                    return self(aten.sym_size.int, node, shape.index(size))
        raise AssertionError(f"no node has the size {size}")

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        fake = value(x)
        if same_shape(fake.shape, shape):
            return x
        with self._fake_mode, internals.enable_python_dispatcher():
            is_static = all(isinstance(size, int) for size in (*fake.shape, *fake.stride()))
            is_view = is_static and fake.is_contiguous()
            is_view = is_view or internals.storage_id(fake.reshape(shape)) == internals.storage_id(fake)
        return self(aten.view.default, x if is_view else self.contiguous(x), list(shape))

    def contiguous(self, x: Node) -> Node:
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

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
        inverse = [order.index(dim) for dim in range(len(order))]
        return self(aten.permute.default, self.contiguous(self(aten.permute.default, x, order)), inverse)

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
