"""Attention over a prefix tree: a key is visible if it is an ancestor, and the program's own mask agrees."""

import functools
from typing import Any

import sympy

from cp_compile.attention import masking
from cp_compile.ir import expr
from cp_compile.ir.expr import FALSE, KV, TRUE, B, Expr, Q, apply
from cp_compile.passes.capture.sdpa import masked

LOOKS_AHEAD = "lets a query see later tokens"
_POSITION, _DISTANCE = sympy.symbols("position distance", integer=True, nonnegative=True)
_ARITHMETIC: dict[str, Any] = {"add": sympy.Add, "mul": sympy.Mul, "sub": lambda a, b: a - b, "neg": lambda a: -a}
_RELATIONS: dict[str, Any] = {"lt": sympy.Lt, "le": sympy.Le, "eq": sympy.Eq}


def _assuming(root: Expr, is_ahead: bool) -> Expr:
    """`root` simplified for keys that are after the query, or for those that are not."""
    places = {Q: _POSITION, KV: _POSITION + _DISTANCE + 1} if is_ahead else {Q: _POSITION + _DISTANCE, KV: _POSITION}

    @functools.cache
    def formula(node: Expr) -> Any:
        if node.op == "const":
            return sympy.Integer(node.value)
        if node.op in _ARITHMETIC:
            return _ARITHMETIC[node.op](*map(formula, node.args))
        return places[node] if node in places else sympy.Dummy(integer=True)

    def decide(node: Expr, _: list[Expr]) -> Expr | None:
        if node.op not in _RELATIONS or node.args[0].dtype != Q.dtype:
            return None
        verdict = _RELATIONS[node.op](formula(node.args[0]) - formula(node.args[1]), 0)
        return {sympy.true: TRUE, sympy.false: FALSE}.get(verdict)

    return expr.rewrite(root, decide)


def looks_ahead(score: Expr) -> Expr:
    """Where a query sees a later key. For most masks it is a constant, and for the others the data tells."""
    visible = _assuming(masking.split(score).visible, is_ahead=True)
    return apply("and", visible, apply("lt", Q, KV))


def must_see(score: Expr) -> Expr:
    """What must hold of some key for each query. If all are soft-masked, it attends to later ones too."""
    parts = masking.split(score)
    is_hard = parts.allowed is parts.visible or _assuming(parts.allowed, is_ahead=True) is FALSE
    return TRUE if is_hard else parts.visible


def operands_read(score: Expr) -> set[int]:
    """By the checks of a batch."""
    return {load.value for load in expr.loads(*by_row(score), looks_ahead(score), must_see(score))}


def _substituted(root: Expr, variables: dict[Expr, Expr]) -> Expr:
    return expr.rewrite(root, lambda node, _: variables.get(node))


def by_row(root: Expr) -> list[Expr]:
    """The parts that rows must agree in: the largest that vary with the row and one token, and dense masks."""
    if "b" not in root.variables:
        return []
    if "score" not in root.variables and (root.op == "load" or not expr.is_square(root)):
        return [root]
    return list(dict.fromkeys(part for arg in root.args for part in by_row(arg)))


def over_the_tree(score: Expr, first: int) -> Expr:
    """The score function of the packed sequence. Operands from `first` on give a node's row, its column and its end."""
    row, column, end = (lambda x, number=number: expr.load(number, [x], Q.dtype) for number in range(first, first + 3))
    columns = {Q: column(Q), KV: column(KV)}
    score = _assuming(score, is_ahead=False)
    parts = {
        x: _substituted(x, columns | {B: row(Q if "q" in x.variables or "kv" not in x.variables else KV)})
        for x in by_row(score)
    }
    is_ancestor = apply("and", apply("le", KV, Q), apply("lt", Q, end(KV)))
    return masked(_substituted(score, columns | parts), is_ancestor)
