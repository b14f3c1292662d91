"""Masks and score functions, as scalar expressions of ``(score, b, h, q, kv)``.

The compiler builds them, the planner bounds them, and the kernels inline them. An expression has
one of four types: bool, int64, float32 or float64. Both sides of a binary op have the same type.
Half precision is float32 followed by ``round``.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cp_compile.compat.tensors import real_tensors
from cp_compile.ir.sizes import Size

#: Every pointwise op, with its meaning.
POINTWISE: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "min": torch.minimum,
    "max": torch.maximum,
    "neg": operator.neg,
    "abs": torch.abs,
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "sqrt": torch.sqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "floor": torch.floor,
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": torch.where,
}
_COMPARISONS = ("eq", "lt", "le")
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_INFIX |= {"eq": "==", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One node. Nodes are interned, so equal expressions are the same object.

    ``op`` is a key of `POINTWISE` or one of:

    - ``var``: the variable named ``value``. ``row`` is the query's index in the kernel's buffer.
    - ``const``: the number ``value``.
    - ``scalar``: run-time integer number ``value``, such as a symbolic length.
    - ``load``: tensor operand number ``value`` at the indices ``args``, converted to ``dtype``.
      A negative index counts from the end; one still out of range is clamped.
    - ``cast``: conversion to ``dtype``.
    - ``round``: a round trip through the narrower float type named ``value``.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any
    variables: frozenset[str]

    def __repr__(self) -> str:
        args = [repr(arg) for arg in self.args]
        if self.op in ("var", "const"):
            return str(self.value)
        if self.op == "scalar":
            return f"n{self.value}"
        if self.op == "load":
            return f"t{self.value}[{', '.join(args)}]"
        if self.op in _INFIX:
            return f"({args[0]} {_INFIX[self.op]} {args[1]})"
        name = {"cast": dtype_name(self.dtype), "round": self.value}.get(self.op, self.op)
        return f"{name}({', '.join(args)})"


@functools.cache
def _intern(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any) -> Expr:
    variables = frozenset([value] if op == "var" else []).union(*(arg.variables for arg in args))
    return Expr(op, args, dtype, value, variables)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widen(dtype: torch.dtype) -> torch.dtype:
    """The expression type that holds values of `dtype`."""
    if dtype in (torch.bool, torch.float64):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def var(name: str, dtype: torch.dtype = torch.int64) -> Expr:
    return _intern("var", (), dtype, name)


def const(value: float, dtype: torch.dtype = torch.int64) -> Expr:
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return _intern("const", (), dtype, kind(value))


def scalar(number: int) -> Expr:
    return _intern("scalar", (), torch.int64, number)


def load(number: int, indices: Sequence[Expr], dtype: torch.dtype) -> Expr:
    return _intern("load", tuple(indices), widen(dtype), number)


B, H, Q, KV, ROW = (var(name) for name in ("b", "h", "q", "kv", "row"))
TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """`x` as the program would hold it in a tensor of `dtype`."""
    wide = widen(dtype)
    if x.dtype != wide:
        x = _fold(_intern("cast", (x,), wide, None))
    if dtype.is_floating_point and dtype != wide and (x.op, x.value) != ("round", dtype_name(dtype)):
        x = _fold(_intern("round", (x,), wide, dtype_name(dtype)))
    return x


def apply(op: str, *operands: Expr | float) -> Expr:
    """A pointwise op, simplified. Python numbers take the type of the last expression."""
    dtype = [x for x in operands if isinstance(x, Expr)][-1].dtype
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    return _shortcut(op, args) or _fold(_intern(op, args, torch.bool if op in _COMPARISONS else dtype, None))


def _shortcut(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """The result of an op that is plain from its operands."""
    first, last = args[0], args[-1]
    if op == "not" and first.op == "not":
        return first.args[0]
    if op == "where":
        if first.op == "const" or args[1] is last:
            return args[1] if first is TRUE else last
        if last.dtype == torch.bool:
            return apply("or", apply("and", first, args[1]), apply("and", apply("not", first), last))
    if op in ("and", "or") and first.dtype == torch.bool:
        neutral = TRUE if op == "and" else FALSE
        for x, other in ((first, last), (last, first)):
            if x.op == "const" or x is other:
                return other if x is neutral else x
            if x.op == "not" and x.args[0] is other:
                return apply("not", neutral)
    if op in ("add", "sub", "mul", "div"):
        identity = const(op in ("mul", "div"), first.dtype)
        if last is identity:
            return first
        if first is identity and op in ("add", "mul"):
            return last
    return None


def _fold(node: Expr) -> Expr:
    if any(arg.op != "const" for arg in node.args):
        return node
    with real_tensors():
        return const(Values({})(node).item(), node.dtype)


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node` with other operands."""
    if node.op in POINTWISE:
        return apply(node.op, *args)
    if node.op in ("cast", "round"):
        return cast(args[0], getattr(torch, node.value) if node.value else node.dtype)
    return _intern(node.op, tuple(args), node.dtype, node.value)


def walk(*roots: Expr) -> list[Expr]:
    """Every node once, operands first."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def rewrite(root: Expr, replace: Callable[[Expr, list[Expr]], Expr | None]) -> Expr:
    """Rebuild from the leaves up. ``replace(node, new operands)`` returns None to keep a node."""
    new: dict[Expr, Expr] = {}
    for node in walk(root):
        args = [new[arg] for arg in node.args]
        new[node] = replace(node, args) or rebuild(node, args)
    return new[root]


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if node.op == "load"]


def is_square(*nodes: Expr) -> bool:
    """Whether they vary with both the query and the key."""
    return {"q", "kv"} <= frozenset().union(*(node.variables for node in nodes))


def derivative(root: Expr, leaf: Expr) -> Expr:
    """The slope of `root` along `leaf`, which is the score or a load."""
    slopes: dict[Expr, Expr] = {}
    for node in walk(root):
        if node is leaf:
            slopes[node] = const(1, node.dtype)
        elif node.dtype.is_floating_point and node.op != "load" and any(x in slopes for x in node.args):
            slopes[node] = _chain_rule(node, [slopes.get(x) for x in node.args])
    return slopes.get(root, const(0, root.dtype))


def _chain_rule(y: Expr, slopes: list[Expr | None]) -> Expr:
    zero, one, a, b = const(0, y.dtype), const(1, y.dtype), y.args[0], y.args[-1]
    if y.op in ("cast", "round"):
        return cast(slopes[0] or zero, y.dtype)
    if y.op == "where":
        return apply("where", a, slopes[1] or zero, slopes[2] or zero)

    def step(low: Expr, high: Expr, tie: float) -> Expr:
        return apply("where", apply("eq", low, high), tie, cast(apply("lt", low, high), y.dtype))

    partials: dict[str, Callable[[], tuple[Expr, ...]]] = {
        "add": lambda: (one, one),
        "sub": lambda: (one, apply("neg", one)),
        "mul": lambda: (b, a),
        "div": lambda: (apply("div", 1, b), apply("neg", apply("div", y, b))),
        "mod": lambda: (one, apply("neg", apply("floordiv", a, b))),
        "pow": lambda: (apply("mul", b, apply("pow", a, apply("sub", b, 1))), _pow_slope(a, y)),
        "min": lambda: (step(a, b, 0.5), step(b, a, 0.5)),
        "max": lambda: (step(b, a, 0.5), step(a, b, 0.5)),
        "neg": lambda: (apply("neg", one),),
        "abs": lambda: (apply("sub", step(zero, a, 0), step(a, zero, 0)),),
        "exp": lambda: (y,),
        "log": lambda: (apply("div", 1, a),),
        "tanh": lambda: (apply("sub", 1, apply("mul", y, y)),),
        "sigmoid": lambda: (apply("mul", y, apply("sub", 1, y)),),
        "sqrt": lambda: (apply("div", 0.5, y),),
        "sin": lambda: (apply("cos", a),),
        "cos": lambda: (apply("neg", apply("sin", a)),),
        "floor": tuple,
        "floordiv": tuple,
    }
    terms = [apply("mul", partial, slope) for partial, slope in zip(partials[y.op](), slopes) if slope]
    return functools.reduce(functools.partial(apply, "add"), terms, zero)


def _pow_slope(base: Expr, power: Expr) -> Expr:
    return apply("where", apply("eq", base, 0), 0, apply("mul", power, apply("log", base)))


class Values:
    """Evaluates expressions on tensors that broadcast against each other, each node once."""

    def __init__(
        self, variables: Mapping[str, Tensor], operands: Sequence[Tensor] = (), scalars: Sequence[int] = ()
    ) -> None:
        self.variables, self.operands, self.scalars = variables, operands, scalars
        self.device = next((x.device for x in variables.values()), torch.device("cpu"))
        self._known: dict[Expr, Tensor] = {}

    def __call__(self, node: Expr) -> Tensor:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def indices(self, node: Expr) -> tuple[Tensor, ...]:
        """Where a load reads, within range."""

        def within(index: Expr, size: int) -> Tensor:
            i, is_natural = self(index), index.op == "var" or (index.op == "const" and index.value >= 0)
            return (i if is_natural else torch.where(i < 0, i + size, i)).clamp(0, size - 1)

        return tuple(map(within, node.args, self.operands[node.value].shape))

    def _compute(self, node: Expr) -> Tensor:
        if node.op == "var":
            return self.variables[node.value]
        if node.op in ("const", "scalar"):
            number = node.value if node.op == "const" else self.scalars[node.value]
            return torch.scalar_tensor(number, dtype=node.dtype, device=self.device)
        if node.op == "load":
            # Python's indexing would read the value of an index that has no dimensions, which a trace cannot.
            indices = tuple(map(torch.atleast_1d, self.indices(node)))
            return self.operands[node.value][indices].to(node.dtype)
        args = [self(arg) for arg in node.args]
        if node.op == "round":
            return args[0].to(getattr(torch, node.value)).to(node.dtype)
        if node.op == "cast":
            return args[0].to(node.dtype)
        return POINTWISE[node.op](*args).to(node.dtype)


def to_text(root: Expr) -> str:
    """The expression as text, which can be an op's argument and so part of every cache key."""
    numbers = {node: number for number, node in enumerate(walk(root))}
    rows = [[x.op, [numbers[arg] for arg in x.args], dtype_name(x.dtype), x.value] for x in numbers]
    return json.dumps(rows, separators=(",", ":"))


def from_text(text: str) -> Expr:
    nodes: list[Expr] = []
    for op, args, dtype, value in json.loads(text):
        nodes.append(_intern(op, tuple(nodes[arg] for arg in args), getattr(torch, dtype), value))
    return nodes[-1]


#: The variable that runs along each dimension, from the last.
VARIABLES = (KV, Q, H, B)


def materialize(formula: str, operands: Sequence[Tensor], like: Tensor, shape: Sequence[Size]) -> Tensor:
    """The tensor whose entries an expression's text describes."""
    variables = {
        variable.value: torch.arange(size, device=like.device)[(..., *[None] * dim)]
        for dim, (variable, size) in enumerate(zip(VARIABLES, reversed(shape)))
    }
    entries = Values(variables, operands)(from_text(formula))
    return entries.to(like.dtype).expand(list(shape)).clone(memory_format=torch.contiguous_format)
