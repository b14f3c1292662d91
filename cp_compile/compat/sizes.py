"""Symbolic sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import CeilToInt, FloorToInt, RoundToInt, TruncToInt
from torch.utils._sympy.interp import _run_sympy_handler
from torch.utils._sympy.reference import PythonReferenceAnalysis

assume = torch._check
#: The functions that turn a float into a size. `apply_sympy` cannot run them on proxies.
ROUNDINGS: dict[type, Callable[..., int]] = {
    TruncToInt: math.trunc,
    FloorToInt: math.floor,
    CeilToInt: math.ceil,
    RoundToInt: round,
}


def hint(size: Any) -> int:
    """The value of a size in the call being compiled, with no guard. A data-dependent one counts as 2."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if value is None else value


def under_its_final_name(x: Any) -> Any:
    """A size whose symbol has been found equal to another. Inductor 2.11 would bind only the old one."""
    if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol and x.node.expr != x.node._expr:
        return x.node.shape_env.create_symintnode(x.node.expr, hint=x.node.hint)
    return x


def apply_sympy(expression: sympy.Expr, operands: list[Any]) -> Any:
    """The outermost op of a size's expression, on numbers or FX proxies."""
    return _run_sympy_handler(PythonReferenceAnalysis, operands, expression)


def with_formula(size: torch.SymInt, formula: sympy.Expr) -> Any:
    """Another size of the same shape environment."""
    return size.node.shape_env.create_symintnode(formula, hint=None)


def guards_on(sizes: Sequence[torch.SymInt]) -> str:
    """All that has been assumed of these inputs of a graph, as text."""
    known = [x for x in sizes if x.node.hint is not None]
    env: Any = known and known[0].node.shape_env
    return (env and env.produce_guards_expression(sizes, guards=env.get_pruned_guards(known))) or "True"


def guards_hold(guards: str, sizes: Sequence[Any]) -> bool:
    """Symbolic `sizes` are assumed to meet them from then on."""
    return bool(ShapeEnv().evaluate_guards_expression(guards, sizes))
