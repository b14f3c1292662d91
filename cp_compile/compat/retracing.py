"""Tracing a graph again after Dynamo is done with it, under symbols and guards of our own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import preserve_rng_state
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext, tracing
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from cp_compile.compat.dynamo import without_saved_tensor_hooks
from cp_compile.compat.tensors import FakeTensorMode, is_wrapper, real_tensors


class Retracing:
    """A new shape environment, with a symbol for each of `hints`."""

    def __init__(self, hints: Mapping[Any, int], is_static: bool = False) -> None:
        self._env = env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=env)
        self.sizes: dict[Any, Any] = {}
        for number, (name, hint) in enumerate(hints.items()):
            source = ConstantSource(f"size{number}")
            kind = DimDynamic.STATIC if is_static else DimDynamic.DYNAMIC
            symbol = env.create_symbol(hint, source, kind, positive=True if hint >= 0 else None)
            self.sizes[name] = env.create_symintnode(symbol, hint=hint, source=source)
        self._guards: Any = None

    def size(self, old: Any) -> Any:
        """A size of Dynamo's, whose symbols are among the hints."""
        if not isinstance(old, torch.SymInt):
            return old
        formula = old.node.expr
        return int(formula) if formula.is_number else sympy_interp(PythonReferenceAnalysis, self.sizes, formula)

    def like(self, old: Any, real: Any) -> Any:
        """For one of Dynamo's examples. A wrapper such as DTensor takes the sizes of the `real` one."""
        if not isinstance(old, Tensor):
            return self.size(old) if isinstance(old, torch.SymInt) else real
        if is_wrapper(old):
            return self._mode.from_tensor(real, static_shapes=True)
        return self.empty(list(map(self.size, old.shape)), old, list(map(self.size, old.stride())))

    def empty(self, shape: Sequence[Any], like: Tensor, strides: Sequence[Any] | None = None) -> Tensor:
        with self._mode, torch.inference_mode(False):
            options: dict[str, Any] = {"dtype": like.dtype, "device": like.device, "requires_grad": like.requires_grad}
            return torch.empty(shape, **options) if strides is None else torch.empty_strided(shape, strides, **options)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """As Dynamo does, it hides the work from dispatch modes, from checkpoints and from the generators."""
        # A graph with symbols compiles its backward pass at once. With donated buffers that would refuse retain_graph.
        no_donations: Any = mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: [])
        context = tracing(TracingContext(self._mode))
        with real_tensors(), without_saved_tensor_hooks(), preserve_rng_state(), context, no_donations:
            yield

    def settle(self) -> None:
        """Take what has been assumed of the sizes so far as the guards."""
        symbols = list(self.sizes.values())
        code = self._env.produce_guards_expression(symbols, ignore_static=False)
        self._guards = compile(code or "True", "<guards>", "eval")

    def holds(self, values: Mapping[Any, int]) -> bool:
        return self._env.evaluate_guards_expression(self._guards, list(values.values()))


def symbol_of(size: Any) -> sympy.Symbol | None:
    """If a size is just one symbol."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def places_of_symbols(examples: Sequence[Any]) -> dict[Any, tuple[int, Callable[[Any], int]]]:
    """For each of Dynamo's symbols, an input and how to read it there."""
    places: dict[Any, tuple[int, Callable[[Any], int]]] = {}
    for number, x in enumerate(examples):
        sizes: list[tuple[Any, Any]] = [(x, int)]
        if isinstance(x, Tensor) and x.layout == torch.strided:
            for method in (Tensor.size, Tensor.stride):
                sizes += [(method(x, dim), functools.partial(method, dim=dim)) for dim in range(x.ndim)]
        for size, read in sizes:
            if (symbol := symbol_of(size)) is not None:
                places.setdefault(symbol, (number, read))
    return places


def is_data_dependent(node: torch.fx.Node) -> bool:
    """Whether a node of Dynamo's graph gives a size or a number that only the data can tell."""
    return bool(node.meta.get("unbacked_bindings"))
