"""An op that runs an FX subgraph on a few rows at a time, so that its wide values never exist in full.

The subgraph travels as the lines of its generated code, which Inductor's caches can store. Its inputs are the number
of rows, the device, the symbolic sizes, matrices or stacks of them with a row for each token, and tensors that all
rows share. Each of the op's results is of a kind, which says how the subgraph's outputs for the chunks combine:

- ``"rows"``, ``"gradient"``: one output, joined end to end.
- ``"sum"``: one output, added up.
- ``"product"``: two outputs a and b, with ``a.T @ b`` added up.

If there are `triggers`, which also have a row for each token, the op skips the tokens for which all of them are zero.
Such a token's ``"gradient"`` is zero, and its ``"rows"`` are those of some other token.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from cp_compile.comm.collectives import reduced_dtype
from cp_compile.comm.group import Group
from cp_compile.comm.loan import Loan
from cp_compile.compat.inductor import compile_for_any_size
from cp_compile.ir.sizes import dim_order
from cp_compile.ops.library import define, new_token

#: The fewest rows in a chunk, on a CPU and elsewhere. Each chunk reads the weights and adds to their gradient.
CPU_ROWS, DEVICE_ROWS = 256, 2048
BY_TOKEN = ("rows", "gradient")
COUNT = sympy.Symbol("count")


def code_of(graph: Graph, sizes: Sequence[str], shapes: Sequence[Sequence[Any]]) -> list[str]:
    """The code of a subgraph. The `shapes` of its tensor inputs are formulas of `COUNT` and the named `sizes`."""
    lines = graph.python_code("self").src.strip().splitlines()
    return [*lines, f"def shapes({', '.join(['count', *sizes])}): return {list(map(list, shapes))}"]


class _Subgraph:
    def __init__(self, code: tuple[str, ...]) -> None:
        namespace: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
        exec("\n".join(code), namespace)
        self.run, self._shapes = functools.partial(namespace["forward"], None), namespace["shapes"]
        self.compiled: dict[Any, Any] = {}

    def fused(self, most: int, sizes: Sequence[int], rows: list[Tensor], shared: list[Tensor]) -> Callable[..., Any]:
        """Compiled once for all sizes. It takes contiguous rows, and shared tensors with these dense layouts."""
        device, orders = rows[0].device, [*(range(x.ndim) for x in rows), *map(dim_order, shared)]
        types = tuple((tuple(order), x.dtype, x.device) for order, x in zip(orders, [*rows, *shared]))

        def examples(symbol: Callable[[int], Any]) -> list[Any]:
            symbols = list(map(symbol, [most + 1, *sizes]))  # from which Inductor chooses the width of its indices
            return symbols + [
                torch.empty_permuted(shape, order, dtype=dtype, device=place)
                for shape, (order, dtype, place) in zip(self._shapes(*symbols), types)
            ]

        if types not in self.compiled:
            self.compiled[types] = compile_for_any_size(lambda n, *rest: self.run(n, device, *rest), examples, {})
        return lambda count, _, *rest: self.compiled[types](count, *rest)


_load = functools.cache(_Subgraph)


def chunk_size(device: torch.device, fewest: int, most: int | None) -> int:
    size = max(CPU_ROWS if device.type == "cpu" else DEVICE_ROWS, fewest)
    return min(size, most or size)


def _dense(x: Tensor) -> Tensor:
    return x if x.permute(dim_order(x)).is_contiguous() else x.contiguous()


def _by_result(kinds: Sequence[str], outputs: Sequence[Tensor]) -> list[tuple[str, list[Tensor]]]:
    remaining = iter(outputs)
    return [(kind, list(itertools.islice(remaining, 2 if kind == "product" else 1))) for kind in kinds]


def _run(
    rows: list[Tensor], shared: list[Tensor], triggers: list[Tensor], code: list[str], kinds: list[str], *options: Any
) -> list[Tensor]:
    *how, name, _ = options
    token = new_token(rows[0])
    if not triggers:
        return [*_in_chunks(rows, shared, code, kinds, *how), token]
    group, count = Group.named(name), len(rows[0])
    chosen = group.read(_is_needed(rows, triggers)).nonzero()[:, 0].to(rows[0].device)
    skips, loan = len(chosen) < count, Loan(group, len(chosen))
    outputs = _in_chunks(loan.lend([x[chosen] for x in rows] if skips else rows), shared, code, kinds, *how)
    by_token = [number for number, kind in enumerate(kinds) if kind in BY_TOKEN]
    for number, x in zip(by_token, loan.take_back([outputs[number] for number in by_token])):
        if skips:
            x = (
                (x[:1] if kinds[number] == "rows" else torch.zeros_like(x[:1]))
                .repeat(count, 1)
                .index_copy_(0, chosen, x)
            )
        outputs[number] = x
    return [*outputs, token]


def _is_needed(rows: list[Tensor], triggers: list[Tensor]) -> Tensor:
    """A token that is not finite makes NaNs of the gradients, even if it is ignored."""
    reasons = [x.any(1) for x in triggers] + [~x.sum(1).isfinite() for x in rows if x.is_floating_point()]
    is_needed = torch.stack(reasons).any(0)
    is_needed[:1].fill_(True)  # its results stand in for those of the skipped
    return is_needed


def _in_chunks(
    rows: list[Tensor],
    shared: list[Tensor],
    code: list[str],
    kinds: list[str],
    sizes: list[int],
    fewest: int,
    most: int | None,
    fuses: bool,
) -> list[Tensor]:
    device, count, shared = rows[0].device, rows[0].shape[-2], list(map(_dense, shared))
    size, subgraph = chunk_size(device, fewest, most), _load(tuple(code))
    outputs: list[Tensor] = []
    with torch.autocast(device.type, enabled=False):
        run = subgraph.fused(size, sizes, rows, shared) if fuses and count else subgraph.run
        for start in range(0, max(count, 1), size):
            chunk = [x[..., start : start + size, :].contiguous() for x in rows]
            parts = _by_result(kinds, run(chunk[0].shape[-2], device, *sizes, *chunk, *shared))
            dtypes = [values[0].dtype for _, values in parts]
            outputs = outputs or [_room(kind, values, count, reduced_dtype) for kind, values in parts]
            for output, (kind, values) in zip(outputs, parts):
                _include(output, kind, values, start)
            del chunk, parts, values
    return [output.to(dtype) for output, dtype in zip(outputs, dtypes)]


def _room(kind: str, values: list[Tensor], count: int, widen: Callable[[Any], Any] = lambda dtype: dtype) -> Tensor:
    first = values[0]
    if kind in BY_TOKEN:
        return first.new_empty(*first.shape[:-2], count, first.shape[-1])
    shape = first.shape if kind == "sum" else [x.shape[1] for x in values]
    return first.new_zeros(shape, dtype=widen(first.dtype))


def _include(output: Tensor, kind: str, values: list[Tensor], start: int) -> None:
    if kind in BY_TOKEN:
        output[..., start : start + values[0].shape[-2], :] = values[0]
    elif kind == "product" and output.dtype == values[0].dtype:
        output.addmm_(values[0].T, values[1])
    else:
        output += values[0] if kind == "sum" else values[0].T @ values[1]


def _fake(
    rows: list[Tensor], shared: list[Tensor], _: Any, code: list[str], kinds: list[str], sizes: list[int], *__: Any
) -> list[Tensor]:
    """One chunk of a fixed size, so that nothing guards on the number of rows."""
    device, count = rows[0].device, rows[0].shape[-2]
    chunk = [x.new_empty(*x.shape[:-2], 2, x.shape[-1]) for x in rows]
    with torch.autocast(device.type, enabled=False):
        outputs = _load(tuple(code)).run(2, device, *sizes, *chunk, *shared)
    return [*(_room(kind, values, count) for kind, values in _by_result(kinds, outputs)), new_token(rows[0])]


#: A chunk has at least `fewest` rows, and at most `most`. Inductor compiles the subgraph if it `fuses`.
#: The ranks of a `group` share the tokens that are not skipped evenly. The last result is a token.
by_rows = define(
    "by_rows(Tensor[] rows, Tensor[] shared, Tensor[] triggers, str[] code, str[] kinds, SymInt[] sizes, int fewest,"
    " SymInt? most, bool fuses, str group, Tensor? token) -> Tensor[]",
    _run,
    _fake,
)
