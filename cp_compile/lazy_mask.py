"""A mask on its way from one graph to another: a formula and the vectors it reads, in place of the square."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cp_compile import expr
from cp_compile import torch_internals as internals
from cp_compile.layout import Size
from cp_compile.lazy import LazyTensor, untraced

#: The variable that runs along each dimension, from the last.
VARIABLES = (expr.KV, expr.Q, expr.H, expr.B)


@dataclass(eq=False)
class Recipe:
    data: Tensor  # empty, or the mask once `is_whole`
    formula: str
    operands: Sequence[Tensor]
    is_whole: bool = False
    built: Tensor | None = None
    lent: int | None = None

    @property
    def like(self) -> Tensor:
        return self.data


def evaluate(formula: str, operands: Sequence[Tensor], like: Tensor, shape: Sequence[Size]) -> Tensor:
    variables = {
        variable.value: torch.arange(size, device=like.device)[(..., *[None] * dim)]
        for dim, (variable, size) in enumerate(zip(VARIABLES, reversed(shape)))
    }
    entries = expr.Values(variables, operands)(expr.from_text(formula))
    return entries.to(like.dtype).expand(list(shape)).clone(memory_format=torch.contiguous_format)


class LazyMask(LazyTensor):
    """A graph compiled with ``backend="cp"`` takes the formula. Any other use builds the mask, once."""

    _contents: Recipe

    def __init__(self, recipe: Recipe, *_: Any) -> None:
        vars(self).update((f"_operand_{number}", x) for number, x in enumerate(recipe.operands))

    def _whole(self) -> Tensor:
        recipe = self._contents
        whole = recipe.data if recipe.is_whole else recipe.built
        if whole is None:
            whole = evaluate(recipe.formula, recipe.operands, recipe.data, self.shape)
            recipe.built = None if internals.is_fake(whole) else whole
        return whole

    def _write_back(self, whole: Tensor) -> None:
        if internals.is_tracing():
            raise RuntimeError('cp_compile: only backend="cp" can write to this mask. Pass it cp_compile.full(mask).')

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._notice_writes()
        recipe = self._contents
        names = [f"_operand_{number}" for number in range(len(recipe.operands))]
        return ["_stored", *names], (recipe.formula, recipe.is_whole)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> LazyMask:
        operands = [tensors[f"_operand_{number}"] for number in range(len(tensors) - 1)]
        return LazyMask(Recipe(tensors["_stored"], metadata[0], operands, metadata[1]), shape, strides)

    @untraced
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._whole())


def from_outputs(hollow: Tensor, formula: str, operands: Sequence[Tensor]) -> LazyMask:
    """`hollow` has the mask's dtype and shape, with a last dimension of 0."""
    shape = hollow.shape[:-1]
    return LazyMask(Recipe(hollow.new_empty([0] * len(shape)), formula, operands), shape)
