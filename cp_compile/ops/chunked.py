"""An op that runs an FX subgraph on a few rows at a time, so that its wide values never exist in full.

The subgraph travels as the lines of its generated code, which Inductor's caches can store. Its inputs are the number
of rows, the device, matrices with a row for each token, and tensors that all rows share. Each of the op's results is
of a kind, which says how the subgraph's outputs for the chunks combine:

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

import torch
from torch import Tensor

from cp_compile.comm.collectives import reduced_dtype
from cp_compile.comm.group import Group
from cp_compile.comm.loan import Loan
from cp_compile.compat.inductor import compile_for_any_size
from cp_compile.ops.library import define, new_token

#: The fewest rows in a chunk, on a CPU and elsewhere. Each chunk reads the weights and adds to their gradient.
CPU_ROWS, DEVICE_ROWS = 256, 2048
BY_TOKEN = ("rows", "gradient")


@functools.cache
def _load(code: tuple[str, ...]) -> Callable[..., Sequence[Tensor]]:
    namespace: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
    exec("\n".join(code), namespace)
    return functools.partial(namespace["forward"], None)


@functools.cache
def _compile(
    code: tuple[str, ...], size: int, device: torch.device, rows: tuple[Any, ...], shared: tuple[Any, ...]
) -> Any:
    def examples(symbol: Callable[[int], Any]) -> list[Any]:
        count = symbol(size)  # the largest, from which Inductor chooses the width of its indices
        inputs = [torch.empty(count, width, dtype=dtype, device=device) for width, dtype in rows]
        inputs += [torch.empty_strided(*layout, dtype=dtype, device=place) for *layout, dtype, place in shared]
        return [count, *inputs]

    compiled = compile_for_any_size(lambda count, *inputs: _load(code)(count, device, *inputs), examples, {})
    return lambda count, _, *inputs: compiled(count, *inputs)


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
    fewest: int,
    most: int | None,
    fuses: bool,
) -> list[Tensor]:
    device, count = rows[0].device, len(rows[0])
    size = max(CPU_ROWS if device.type == "cpu" else DEVICE_ROWS, fewest)
    size = min(size, most or size)
    outputs: list[Tensor] = []
    with torch.autocast(device.type, enabled=False):
        subgraph = _load(tuple(code))
        if fuses and count:
            layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in shared)
            subgraph = _compile(tuple(code), size, device, tuple((x.shape[1], x.dtype) for x in rows), layouts)
        for start in range(0, max(count, 1), size):
            chunk = [x[start : start + size].contiguous() for x in rows]
            parts = _by_result(kinds, subgraph(len(chunk[0]), device, *chunk, *shared))
            dtypes = [values[0].dtype for _, values in parts]
            outputs = outputs or [_room(kind, values, count, reduced_dtype) for kind, values in parts]
            for output, (kind, values) in zip(outputs, parts):
                _include(output, kind, values, start)
            del chunk, parts, values
    return [output.to(dtype) for output, dtype in zip(outputs, dtypes)]


def _room(kind: str, values: list[Tensor], count: int, widen: Callable[[Any], Any] = lambda dtype: dtype) -> Tensor:
    first = values[0]
    if kind in BY_TOKEN:
        return first.new_empty(count, first.shape[1])
    shape = first.shape if kind == "sum" else [x.shape[1] for x in values]
    return first.new_zeros(shape, dtype=widen(first.dtype))


def _include(output: Tensor, kind: str, values: list[Tensor], start: int) -> None:
    if kind in BY_TOKEN:
        output[start : start + len(values[0])] = values[0]
    elif kind == "product" and output.dtype == values[0].dtype:
        output.addmm_(values[0].T, values[1])
    else:
        output += values[0] if kind == "sum" else values[0].T @ values[1]


def _fake(
    rows: list[Tensor], shared: list[Tensor], _: Any, code: list[str], kinds: list[str], *__: Any
) -> list[Tensor]:
    """One chunk of a fixed size, so that nothing guards on the number of rows."""
    device, chunk = rows[0].device, [x.new_empty(2, x.shape[1]) for x in rows]
    with torch.autocast(device.type, enabled=False):
        outputs = _load(tuple(code))(2, device, *chunk, *shared)
    return [*(_room(kind, values, rows[0].shape[0]) for kind, values in _by_result(kinds, outputs)), new_token(rows[0])]


#: A chunk has at least `fewest` rows, and at most `most`. Inductor compiles the subgraph if it `fuses`.
#: The ranks of a `group` share the tokens that are not skipped evenly. The last result is a token.
by_rows = define(
    "by_rows(Tensor[] rows, Tensor[] shared, Tensor[] triggers, str[] code, str[] kinds, int fewest, SymInt? most,"
    " bool fuses, str group, Tensor? token) -> Tensor[]",
    _run,
    _fake,
)
