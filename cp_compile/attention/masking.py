"""Finds the mask inside a score function.

Programs mask in two ways. A score of -inf hides a key outright. A huge negative score, such as
``finfo.min``, is a soft mask. It hides the key only if the row has a key without one: a row that is soft-masked
throughout attends to all its keys. Both let tiles be skipped, the second only outside such rows.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from cp_compile.ir import expr
from cp_compile.ir.expr import FALSE, TRUE, Expr, apply

#: Scores at or below these count as masks. Float32 cannot resolve a score beside the first.
_SOFT_MASK, _SOFT_MASK_FLOAT16 = -1e8, -65504.0


@dataclass(frozen=True)
class Masking:
    allowed: Expr  # the score is not -inf
    visible: Expr  # nor is it soft-masked
    score: Expr  # the score function where `visible` holds, applied to ``factor * score``
    factor: float

    @functools.cached_property
    def operands(self) -> list[int]:
        """The operands that decide which tiles are empty."""
        return sorted({load.value for load in expr.loads(self.allowed, self.visible)})


class _Parts(NamedTuple):
    blocked: Expr
    soft_masked: Expr  # includes blocked
    rest: Expr | None  # None if always soft-masked


@functools.cache
def split(score: Expr) -> Masking:
    parts = _parts(score)
    rest = expr.rewrite(parts.rest or expr.var("score", score.dtype), _keep_precision)
    rest, factor = _hoist_scale(rest)
    return Masking(apply("not", parts.blocked), apply("not", parts.soft_masked), rest, factor)


def _keep_precision(node: Expr, args: list[Expr]) -> Expr | None:
    """Scores stay in float32, as in every flash kernel, even where the program rounds them."""
    return args[0] if node.op == "round" and "score" in node.variables else None


def _hoist_scale(score: Expr) -> tuple[Expr, float]:
    """Take out a constant factor on the raw score, which kernels apply for free."""
    users = [node for node in expr.walk(score) if any(arg.value == "score" for arg in node.args)]
    if len(users) != 1 or not (scaling := _scaling(users[0])):
        return score, 1.0
    rest, factor = _hoist_scale(expr.rewrite(score, lambda x, _: scaling[0] if x is users[0] else None))
    return rest, factor * scaling[1]


def _scaling(node: Expr) -> tuple[Expr, float] | None:
    """``(x, c)`` if `node` is x times a positive constant c."""
    if node.op in ("mul", "div"):
        x, c = node.args[::-1] if node.op == "mul" and node.args[0].op == "const" else node.args
        if c.op == "const" and 0 < c.value < math.inf:
            return x, c.value if node.op == "mul" else 1 / c.value
    return None


@functools.cache
def _parts(node: Expr) -> _Parts:
    if node.op == "const":
        soft_masked = _is_soft_masked(node)
        return _Parts(apply("eq", node, -math.inf), TRUE if soft_masked else FALSE, None if soft_masked else node)
    if node.op == "where" and "score" not in node.args[0].variables:
        condition, a, b = node.args[0], _parts(node.args[1]), _parts(node.args[2])
        return _Parts(
            apply("where", condition, a.blocked, b.blocked),
            apply("where", condition, a.soft_masked, b.soft_masked),
            apply("where", condition, a.rest, b.rest) if a.rest and b.rest else a.rest or b.rest,
        )
    if node.op == "add":
        a, b = map(_parts, node.args)
        rest = apply("add", a.rest, b.rest) if a.rest and b.rest else None
        return _Parts(apply("or", a.blocked, b.blocked), apply("or", a.soft_masked, b.soft_masked), rest)
    if node.op == "sub" and "score" in node.args[0].variables and "score" not in node.args[1].variables:
        return _parts(apply("add", node.args[0], apply("neg", node.args[1])))
    if node.op == "max" and _is_soft_masked(node.args[1]):
        inner = _parts(node.args[0])
        return inner if node.args[1].value == -math.inf else inner._replace(blocked=FALSE)
    if "score" not in node.variables and _may_be_soft_mask(node) and not _is_selection(node):
        half = any(x.value == "float16" for x in expr.walk(node))
        return _Parts(apply("eq", node, -math.inf), apply("le", node, _SOFT_MASK_FLOAT16 if half else _SOFT_MASK), node)
    if kept := _keeps_masks(node):
        inner = _parts(kept)
        args = [inner.rest if arg is kept and inner.rest else arg for arg in node.args]
        return inner._replace(rest=inner.rest and expr.rebuild(node, args))
    return _Parts(FALSE, FALSE, node)


def _keeps_masks(node: Expr) -> Expr | None:
    """The operand of a conversion or a mild scaling, under which a soft-masked score stays soft-masked."""
    if node.op in ("cast", "round") and node.args[0].dtype.is_floating_point:
        return node.args[0]
    scaling = _scaling(node)
    return scaling[0] if scaling and scaling[1] >= 1 / 64 else None


def _is_selection(node: Expr) -> bool:
    return node.op in ("where", "add") or (node.op in ("cast", "round") and _is_selection(node.args[0]))


def _is_soft_masked(node: Expr) -> bool:
    return node.op == "const" and (node.value <= _SOFT_MASK or node.value == _SOFT_MASK_FLOAT16)


def _may_be_soft_mask(node: Expr) -> bool:
    """Whether a bias is worth testing: it involves a huge constant, or is a mask tensor's own entry."""
    if node.op in ("cast", "round"):
        return _may_be_soft_mask(node.args[0])
    if node.op == "load":
        mixed = any("kv" in i.variables and i.variables & {"q", "row"} for i in node.args)
        return node.dtype.is_floating_point and not mixed
    constants = [x.value for x in expr.walk(node) if x.op == "const" and x.dtype.is_floating_point]
    return any(abs(value) >= -_SOFT_MASK or abs(value) == -_SOFT_MASK_FLOAT16 for value in constants)
