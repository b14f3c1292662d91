"""A mask on its way from one graph to another: a formula and the vectors it reads, in place of the square."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cp_compile.compat.tensors import is_fake, is_tracing
from cp_compile.ir import expr
from cp_compile.runtime.lazy import LazyTensor, untraced


@dataclass(eq=False)
class MaskContents:
    data: Tensor  # empty, or the mask once `is_materialized`
    formula: str
    operands: Sequence[Tensor]
    is_materialized: bool = False
    built: Tensor | None = None
    lent: int | None = None

    @property
    def like(self) -> Tensor:
        return self.data


class LazyMask(LazyTensor):
    """A graph compiled with ``backend="cp"`` takes the formula. Any other use builds the mask, once."""

    _contents: MaskContents

    def __init__(self, contents: MaskContents, *_: Any) -> None:
        vars(self).update((f"_operand_{number}", x) for number, x in enumerate(contents.operands))

    def _full(self) -> Tensor:
        contents = self._contents
        full_tensor = contents.data if contents.is_materialized else contents.built
        if full_tensor is None:
            full_tensor = expr.materialize(contents.formula, contents.operands, contents.data, self.shape)
            contents.built = None if is_fake(full_tensor) else full_tensor
        return full_tensor

    def _write_back(self, full_tensor: Tensor) -> None:
        if is_tracing():
            raise RuntimeError('cp_compile: only backend="cp" can write to this mask. Pass it cp_compile.full(mask).')

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._notice_writes()
        contents = self._contents
        names = [f"_operand_{number}" for number in range(len(contents.operands))]
        return ["_stored", *names], (contents.formula, contents.is_materialized)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> LazyMask:
        operands = [tensors[f"_operand_{number}"] for number in range(len(tensors) - 1)]
        return LazyMask(MaskContents(tensors["_stored"], metadata[0], operands, metadata[1]), shape, strides)

    @untraced
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._full())


def from_outputs(hollow: Tensor, formula: str, operands: Sequence[Tensor]) -> LazyMask:
    """`hollow` has the mask's dtype and shape, with a last dimension of 0."""
    shape = hollow.shape[:-1]
    return LazyMask(MaskContents(hollow.new_empty([0] * len(shape)), formula, operands), shape)
