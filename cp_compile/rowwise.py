"""An op that runs a small program on a few rows at a time, so that its wide values never exist whole."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from cp_compile import torch_internals as internals
from cp_compile.collectives import reduced_dtype
from cp_compile.ops import define

#: The fewest rows in a chunk, on a CPU and elsewhere. Each chunk reads the weights and adds to their gradient.
CPU_ROWS, DEVICE_ROWS = 256, 2048


class Program:
    """ATen ops on matrices with one row per token, and on shared tensors. It is text, so that caches can key on it.

    A step is ``[op, args, kwargs]``, where ``{"value": n}`` is the n-th of the inputs and the steps' results.
    A result is ``["rows", n]``, ``["sum", n]`` over the chunks, or ``["product", a, b]`` for the sum of ``a.T @ b``.
    """

    def __init__(self, text: str) -> None:
        self.steps, self.results, self.width, self.inner = json.loads(text)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The values that the results name, for one chunk. The first input has rows."""
        known = list(inputs)
        meanings: dict[str, Callable[[Any], Any]] = {
            "value": known.__getitem__,
            "size": lambda _: [inputs[0].shape[0], self.width],
            "device": lambda _: inputs[0].device,
            "torch": functools.partial(getattr, torch),
        }

        def decode(x: Any) -> Any:
            return next(meanings[kind](y) for kind, y in x.items()) if isinstance(x, dict) else x

        for name, args, kwargs in self.steps:
            op = operator.attrgetter(name)(torch.ops)
            known.append(op(*map(decode, args), **{key: decode(x) for key, x in kwargs.items()}))
        return [known[number] for _, *numbers in self.results for number in numbers]

    def by_result(self, values: Sequence[Tensor]) -> list[tuple[str, list[Tensor]]]:
        remaining = iter(values)
        return [(kind, [next(remaining) for _ in numbers]) for kind, *numbers in self.results]


_parse = functools.cache(Program)


@functools.cache
def _compile(text: str, size: int, rows: tuple[Any, ...], shared: tuple[Any, ...]) -> Callable[..., Sequence[Tensor]]:
    fake_mode, symbol = internals.size_symbols()
    with internals.real_tensors(), torch.inference_mode(False), torch.no_grad():
        with fake_mode:
            count = symbol(size)  # the largest, from which Inductor chooses the width of its indices
            inputs = [torch.empty(count, width, dtype=dtype, device=device) for width, dtype, device in rows]
            inputs += [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype, device in shared]
        graph = make_fx(lambda *args: _parse(text)(*args[:-1]), tracing_mode="symbolic")(*inputs, count)
        compiled = internals.inductor_compile(graph, [*inputs, count], {"size_asserts": False})
    return lambda *args: compiled(*args, len(args[0]))


def _run(rows: list[Tensor], shared: list[Tensor], text: str, fuses: bool) -> list[Tensor]:
    program, first, count = _parse(text), rows[0], len(rows[0])
    size = max(CPU_ROWS if first.is_cpu else DEVICE_ROWS, program.inner)
    outputs: list[Tensor] = []
    with torch.autocast(first.device.type, enabled=False):
        step: Callable[..., Sequence[Tensor]] = program
        if fuses and count:
            layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in shared)
            step = _compile(text, size, tuple((x.shape[1], x.dtype, x.device) for x in rows), layouts)
        for start in range(0, max(count, 1), size):
            parts = program.by_result(step(*(x[start : start + size].contiguous() for x in rows), *shared))
            dtypes = [values[0].dtype for _, values in parts]
            outputs = outputs or [_room(kind, values, count, reduced_dtype) for kind, values in parts]
            for output, (kind, values) in zip(outputs, parts):
                _include(output, kind, values, start)
            del parts, values
    return [output.to(dtype) for output, dtype in zip(outputs, dtypes)]


def _room(kind: str, values: list[Tensor], count: int, widen: Callable[[Any], Any] = lambda dtype: dtype) -> Tensor:
    first = values[0]
    if kind == "rows":
        return first.new_empty(count, first.shape[1])
    shape = first.shape if kind == "sum" else [x.shape[1] for x in values]
    return first.new_zeros(shape, dtype=widen(first.dtype))


def _include(output: Tensor, kind: str, values: list[Tensor], start: int) -> None:
    if kind == "rows":
        output[start : start + len(values[0])] = values[0]
    elif kind == "product" and output.dtype == values[0].dtype:
        output.addmm_(values[0].T, values[1])
    else:
        output += values[0] if kind == "sum" else values[0].T @ values[1]


def _fake(rows: list[Tensor], shared: list[Tensor], text: str, fuses: bool) -> list[Tensor]:
    """One chunk of a fixed size, so that nothing guards on the number of rows."""
    program = _parse(text)
    with torch.autocast(rows[0].device.type, enabled=False):
        parts = program.by_result(program(*(x.new_empty(2, x.shape[1]) for x in rows), *shared))
    return [_room(kind, values, rows[0].shape[0]) for kind, values in parts]


by_rows = define("by_rows(Tensor[] rows, Tensor[] shared, str program, bool fuses) -> Tensor[]", _run, _fake)
