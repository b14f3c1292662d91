"""The pointwise functions between the matmuls of `matmul`. Each runs as it is, or fused by `fusion`.

Each takes a `Variant` and named tensors, and writes its results over the tensors `score` and `grad`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.compat.inductor import round_trip
from cp_compile.ir import expr
from cp_compile.ir.expr import Expr, Values
from cp_compile.kernels import noise
from cp_compile.kernels.interface import Scoring

#: The axes of the tensors that differ between rectangles: batch, head, row and column.
AXES = {"score": "bhrc", "grad": "bhrc", "shift": "bhr_", "delta": "bhr_"}
AXES |= {"b": "b___", "h": "_h__", "q": "__r_", "row": "__r_", "kv": "___c"}
_DRAWN_BY = ("b", "h", "q", "kv")
_PREFIXES = {"var": "", "scalar": "n", "load": "t"}


class Variant(NamedTuple):
    """All that a function's code depends on, besides the types of its tensors."""

    score: Expr
    mask: Expr = expr.TRUE
    dropout: bool = False
    wanted: tuple[Expr, ...] = ()  # the loads to differentiate


def constants(scoring: Scoring, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """The tensors that every rectangle reads in full. Numbers are among them, so that none is compiled in."""
    tensors = {f"t{i}": x.detach() for i, x in enumerate(scoring.operands)}
    tensors |= {f"n{i}": torch.full((), n, device=device) for i, n in enumerate(scoring.scalars)}
    if scoring.seed is not None:
        gain = 1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0
        tensors["seed"] = scoring.seed
        tensors["rate"] = torch.full((), scoring.dropout, dtype=torch.float32, device=device)
        tensors["gain"] = torch.full((), gain, dtype=dtype, device=device)
    return tensors


@functools.cache
def inputs(variant: Variant) -> tuple[str, ...]:
    """The index variables and the `constants` that `variant` reads."""
    names = {_name(node) for node in expr.walk(variant.mask, variant.score) if node.op in _PREFIXES}
    if variant.dropout:
        names |= {*_DRAWN_BY, "seed", "rate", "gain"}
    return tuple(sorted(names - {"score"}))


def to_logits(variant: Variant, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    tensors["score"].copy_(_logits(variant, _Values(tensors)))
    return ()


def to_weights(variant: Variant, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    tensors["score"].copy_(_weights(variant, _Values(tensors)))
    return ()


def drop(variant: Variant, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    tensors["score"].mul_(_gains(tensors))
    return ()


def differentiate(variant: Variant, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """Turns `score` into the weights after dropout, and `grad` from their gradient into the scores'.

    Returns, for each wanted load in turn, flat indices into its operand and the terms to add there.
    """
    values = _Values(tensors)
    weights = _weights(variant, values)
    kept, grad_weights = weights, tensors["grad"]
    if variant.dropout:
        gains = _gains(tensors)
        kept, grad_weights = weights * gains, grad_weights * gains
    grad_logits = weights * (grad_weights - tensors["delta"])

    def gradient(leaf: Expr) -> Tensor:
        slope = expr.derivative(variant.score, leaf)
        if slope is expr.const(1, slope.dtype):
            return grad_logits
        # A slope need not be finite where the logit is -inf.
        return torch.where(weights == 0, 0, grad_logits * values(slope).to(weights.dtype))

    terms = []
    for node in variant.wanted:
        index = weights.new_zeros((), dtype=torch.int64)
        for part, size in zip(values.indices(node), tensors[_name(node)].shape):
            index = index * size + part
        varying = "".join(AXES[name] for name in node.variables)
        others = [dim for dim, axis in enumerate("bhrc") if axis not in varying]
        terms += [index, gradient(node).sum(others) if others else gradient(node)]
    score = next((node for node in expr.walk(variant.score) if node.value == "score"), None)
    tensors["grad"].copy_(gradient(score) if score else torch.zeros_like(weights))
    tensors["score"].copy_(kept)
    return terms


def _name(node: Expr) -> str:
    return f"{_PREFIXES[node.op]}{node.value}"


class _Values(Values):
    """Reads operands and scalars from the named tensors too, and rounds in a way that survives fusion."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        operands = {int(name[1:]): x for name, x in tensors.items() if name.startswith("t")}
        super().__init__(tensors, operands)  # type: ignore[arg-type]

    def _compute(self, node: Expr) -> Tensor:
        if node.op == "round":
            return round_trip(self(node.args[0]), getattr(torch, node.value))
        return self.variables[_name(node)] if node.op == "scalar" else super()._compute(node)


def _logits(variant: Variant, values: Values) -> Tensor:
    scores = values.variables["score"]
    logits = values(variant.score).to(scores.dtype).expand_as(scores)
    return logits if variant.mask is expr.TRUE else logits.where(values(variant.mask), -math.inf)


def _weights(variant: Variant, values: Values) -> Tensor:
    """``exp(logits - shift)``, by way of exp2, which is a quarter faster on the CPU."""
    return (_logits(variant, values) - values.variables["shift"]).mul_(math.log2(math.e)).exp2_()


def _gains(tensors: Mapping[str, Tensor]) -> Tensor:
    draws = noise.uniform(tensors["seed"], [tensors[name] for name in _DRAWN_BY])
    return torch.where(draws >= tensors["rate"], tensors["gain"], 0)
