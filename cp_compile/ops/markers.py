"""Ops that only annotate a graph. The passes remove them.

`to_local` and `from_local` give AOTAutograd local shapes at the boundary of a graph whose inside has global ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cp_compile.ir.convention import BoundaryShard, TokenDims
from cp_compile.ir.sizes import Size, dim_order
from cp_compile.ops.library import define, register_derivative


def _never_runs(*_: Any) -> Tensor:
    raise AssertionError("a boundary marker survived partitioning")


def _fake_marker(rank_of: Callable[[int], int | None]) -> Callable[..., Tensor]:
    def fake(x: Tensor, dim: int, outer: Size, length: Size, ranks: int, rank: int) -> Tensor:
        shape = BoundaryShard(dim, outer).shard(length, ranks).shape(x.shape, rank_of(rank))
        return torch.empty_permuted(shape, dim_order(x), dtype=x.dtype, device=x.device)

    return fake


_MARKER = "(Tensor x, int dim, SymInt outer, SymInt length, int ranks, int rank) -> Tensor"
to_local = define(f"to_local{_MARKER}", _never_runs, _fake_marker(lambda rank: rank))
from_local = define(f"from_local{_MARKER}", _never_runs, _fake_marker(lambda rank: None))
#: Says that `dim` is a sequence, for attention that has to stay as the program wrote it.
sequence_axis = define("sequence_axis(Tensor x, int dim) -> Tensor", _never_runs, lambda x, dim: torch.empty_like(x))
#: Names a graph's output during the trace that finds which outputs are sharded.
probe = define("probe(Tensor x, int number) -> Tensor", _never_runs, lambda x, number: torch.empty_like(x))


register_derivative(to_local, from_local)
register_derivative(from_local, to_local)
register_derivative(sequence_axis, lambda grad, dim: grad)
register_derivative(probe, lambda grad, number: grad)


def _fake_rows(is_packed: bool) -> Callable[..., Tensor]:
    def fake(x: Tensor, dims: list[int], rows: Size, length: Size, nodes: Size) -> Tensor:
        shape = TokenDims(*dims).shape(x.shape, *((1, nodes) if is_packed else (rows, length)))
        return torch.empty_permuted(shape, dim_order(x), dtype=x.dtype, device=x.device)

    return fake


_ROWS = "(Tensor x, int[] dims, SymInt rows, SymInt length, SymInt nodes) -> Tensor"
#: Between a batch and one row of the nodes of its prefix tree. A node's gradient is the sum of its tokens'.
pack_rows = define(f"pack_rows{_ROWS}", _never_runs, _fake_rows(True))
unpack_rows = define(f"unpack_rows{_ROWS}", _never_runs, _fake_rows(False))
pack_gradient = define(f"pack_gradient{_ROWS}", _never_runs, _fake_rows(True))
unpack_gradient = define(f"unpack_gradient{_ROWS}", _never_runs, _fake_rows(False))

register_derivative(pack_rows, unpack_gradient)
register_derivative(unpack_rows, pack_gradient)
