"""Rules that users write for their own ops."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from cp_compile.passes.factors import RULES, SUM, Axes, Labels, Offer, RuleError, Split, results_of
from cp_compile.passes.nodes import same, tensor_operands, value

#: Each registered op's equation. They are part of the compile cache's key.
EQUATIONS: dict[str, str] = {}


def register_rule(op: Any, equation: str) -> None:
    """Say along which dimensions a custom op can run shard by shard.

    `op` is an operator or its name, such as ``"mylib::rms_norm"``. `equation` names the dimensions of each
    tensor argument and result, as in ``"... _, _ -> ... _"``. Dimensions with one name are sharded together.
    ``_`` must stay whole, and ``...`` stands for any number of dimensions. A result that lacks a name is
    taken to be a sum over it. Register the op's backward op too, if it has its own.
    """
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    name = name or (op.name() if hasattr(op, "overloadpacket") else None)
    if not name or "::" not in name or not isinstance(equation, str) or equation.count("->") != 1:
        raise ValueError(
            f"register_rule takes a custom op and an equation such as 'b s _, _ -> b s _', not {op!r} and {equation!r}."
        )
    operand_terms, result_terms = ([term.split() for term in side.split(",")] for side in equation.split("->"))

    def labelled(terms: list[list[str]], tensors: list[Any]) -> list[Labels]:
        found = [_labels(term, x.ndim) for term, x in zip(terms, tensors)]
        if len(terms) != len(tensors) or any(len(labels) != x.ndim for labels, x in zip(found, tensors)):
            shapes = [tuple(x.shape) for x in tensors]
            raise RuleError(f"cp_compile: the rule {equation!r} for {name} does not fit tensors of shapes {shapes}.")
        return found

    def split(node: Node, offer: Offer, axes: Axes) -> Split | None:
        fakes = [value(x) for x in tensor_operands(node)]
        operands, results = labelled(operand_terms, fakes), labelled(result_terms, results_of(node))
        label = (results if offer.is_result else operands)[offer.slot][offer.shard.dim]
        if label is None or any(list(labels).count(label) > 1 for labels in (*operands, *results)):
            return None
        dims = [list(labels).index(label) if label in labels else None for labels in (*operands, *results)]
        places = [
            None if dim is None or same(x.shape[dim], 1) else offer.shard.at(dim)  # it broadcasts
            for dim, x in zip(dims, (*fakes, *results_of(node)))
        ]
        return Split(places[: len(fakes)], [place or SUM for place in places[len(fakes) :]])

    EQUATIONS[name], RULES[name] = equation, split


def _labels(term: list[str], ndim: int) -> Labels:
    labels: list[Any] = []
    for word in term:
        labels += reversed(range(ndim - len(term) + 1)) if word == "..." else [None if word == "_" else word]
    return labels
