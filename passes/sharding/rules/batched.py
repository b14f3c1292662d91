"""The rules of ops that mix their last dimensions, or those that they name, and repeat that over the others."""

from typing import Any

import torch
from torch.fx import Node

from cp_compile.passes.nodes import aten, results_of, tensor_operands, value
from cp_compile.passes.sharding.factors import Factors, aligned, dims_except, factors

_LINEAR_ALGEBRA = (
    *(aten.linalg_solve_triangular, aten._linalg_solve_ex, aten.cholesky_solve, aten.linalg_cholesky_ex),
    *(aten.linalg_inv_ex, aten.linalg_qr, aten._linalg_eigh, aten._linalg_svd, aten.linalg_matrix_exp),
    *(aten._linalg_det, aten._linalg_slogdet),
)
#: Each pooling or resampling op, with the number of dimensions that it acts on.
_SPATIAL = {
    getattr(aten, f"{name.format(count)}{suffix}"): count
    for name in ("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
    for count in (2, 3)
    for suffix in ("", "_backward")
}


def _leading(node: Node, count: int) -> Factors:
    """The first `count` dimensions of all operands and results are a batch."""
    operands, results = tensor_operands(node), results_of(node)
    batch = torch.broadcast_shapes(*(value(x).shape[:count] for x in operands))

    def labels(x: Any) -> list[Any]:
        rest = x.shape[count:]
        return list(aligned(x, [*range(count), *[None] * len(rest)], [*batch, *rest]))

    return Factors([labels(value(x)) for x in operands], [labels(x) for x in results])


@factors(*_LINEAR_ALGEBRA, is_costly=True)
def _linear_algebra(node: Node, named: dict[str, Any]) -> Factors | None:
    """A result that was not asked for, such as the vectors of an SVD, is empty and has no batch."""
    (ndim, *others), results = {value(x).ndim for x in tensor_operands(node)}, results_of(node)
    return None if others or any(x.shape == (0,) for x in results) else _leading(node, ndim - 2)


@factors(*_SPATIAL, needs_entries=True)
def _spatial(node: Node, named: dict[str, Any]) -> Factors:
    return _leading(node, results_of(node)[0].ndim - _SPATIAL[node.target.overloadpacket])


@factors(
    "prims::_low_memory_max_pool_with_offsets", "prims::_low_memory_max_pool_offsets_to_indices", needs_entries=True
)
def _max_pool_by_offsets(node: Node, named: dict[str, Any]) -> Factors:
    """Inductor's form of max pooling."""
    return _leading(node, results_of(node)[0].ndim - len(named["kernel_size"]))


@factors(aten._fft_r2c, aten._fft_c2r, aten._fft_c2c, needs_entries=True)
def _fourier(node: Node, named: dict[str, Any]) -> Factors:
    labels = dims_except(node, named["dim"])
    return Factors([labels], [labels])


@factors(aten.unfold)
def _unfold(node: Node, named: dict[str, Any]) -> Factors:
    labels = dims_except(named["self"], [named["dimension"]])
    return Factors([labels], [[*labels, None]])
