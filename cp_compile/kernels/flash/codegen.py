"""Turns a `Scoring`'s expressions into the Triton functions that the template inlines.

- ``mask(at, inputs)`` and ``score(score, at, inputs)`` evaluate the two expressions.
- ``slope(grad, score, at, inputs)`` carries the gradient of the score function's result to its input.
- ``add_operand_grads(grad, score, at, inputs)`` adds it to the gradients of the operands.

``inputs`` is flat: the scalars, then each operand's pointer, its gradient's, its sizes and its strides.
A node has the shape that its variables broadcast to, so what depends on one axis is a vector.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cp_compile.ir import expr
from cp_compile.ir.expr import Expr
from cp_compile.kernels.flash import arithmetic
from cp_compile.kernels.interface import Scoring

#: No index variable exceeds this. Integer nodes that then stay within 32 bits are computed in 32 bits.
INDEX_LIMIT = 2**28
_INT32, _INT64 = 2**31, 2**63
_AT = ("b", "h", "q", "kv", "row")
_TYPES = {torch.bool: "tl.int1", torch.float32: "tl.float32", torch.float64: "tl.float64"}
_ROUNDED = {"float16": "tl.float16", "bfloat16": "tl.bfloat16"}
_LOGIC = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}"}
_REAL = {
    "div": "{} / {}",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "tanh": "tanh({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "sqrt": "tl.sqrt({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
}
_OPS = _LOGIC | _REAL
_OPS |= {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "floordiv": "floordiv({}, {})",
    "mod": "mod({}, {})",
    "pow": "power({}, {})",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "eq": "{} == {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
}
#: Correctly rounded, for float32 functions of indices: these are often truncated to a bucket's number.
_EXACT = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


class Inlined(NamedTuple):
    inputs: tuple[Any, ...] | None
    mask: Any
    score: Any
    slope: Any
    add_operand_grads: Any


class _Operand(NamedTuple):
    start: int  # in the inputs
    dtype: torch.dtype
    large: bool  # offsets need 64 bits
    has_grad: bool


@dataclass(frozen=True)
class _Signature:
    """What the generated source knows of the inputs."""

    operands: tuple[_Operand, ...]
    large_scalars: tuple[bool, ...]


def inline(scoring: Scoring, operand_grads: Mapping[int, Tensor]) -> Inlined:
    operands = []
    inputs: list[Any] = list(scoring.scalars)
    for number, x in enumerate(scoring.operands):
        extent = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        large = max(extent, x.numel()) >= _INT32
        operands.append(_Operand(len(inputs), x.dtype, large, number in operand_grads))
        inputs += [x, operand_grads.get(number), *x.shape, *x.stride()]
    signature = _Signature(tuple(operands), tuple(abs(n) > INDEX_LIMIT for n in scoring.scalars))
    return Inlined(tuple(inputs) or None, *_functions(scoring.mask, scoring.score, signature))


@functools.cache
def _functions(mask: Expr, score: Expr, signature: _Signature) -> tuple[Any, ...]:
    bodies = [_Body(signature) for _ in range(4)]
    bodies[0].lines.append(f"return {bodies[0].value(mask)}")
    bodies[1].lines.append(f"return {bodies[1].value(score, 'tl.float32')}")
    variable = next((x for x in expr.walk(score) if x.op == "var" and x.value == "score"), None)
    slope = expr.derivative(score, variable) if variable else expr.const(0, score.dtype)
    bodies[2].lines.append(f"return {bodies[2].times_grad(slope)}")
    for load in expr.loads(score):
        if signature.operands[load.value].has_grad:
            bodies[3].add_grad(load, expr.derivative(score, load))
    heads = ["mask(", "score(score, ", "slope(grad, score, ", "add_operand_grads(grad, score, "]
    return tuple(_jit(f"{head}at, inputs)", body.lines) for head, body in zip(heads, bodies))


def _jit(header: str, lines: list[str]) -> Any:
    """A Triton function. Triton reads its source through `linecache`, and tells functions apart by module."""
    source = "\n    ".join([f"def {header}:", *(lines or ["pass"])]) + "\n"
    module = f"cp_compile_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{module}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    helpers = ("floordiv", "mod", "narrow", "power", "tanh", "within")
    scope = {"__name__": module, "tl": tl} | {name: getattr(arithmetic, name) for name in helpers}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[header.partition("(")[0]])


class _Body:
    """The statements of one function, which compute each node once."""

    def __init__(self, signature: _Signature) -> None:
        self.signature = signature
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {}
        self._bounds: dict[Expr, int] = {}  # on the magnitude of an integer or bool

    def value(self, node: Expr, as_type: str | None = None) -> str:
        if node not in self._names:
            for arg in node.args:
                self.value(arg)
            if not node.dtype.is_floating_point:
                self._bounds[node] = 1 if node.dtype == torch.bool else min(self._bound(node), _INT64)
            self._names[node] = self._assign(f"tl.cast({self._code(node)}, {self._type(node)})")
        name = self._names[node]
        return name if as_type in (None, self._type(node)) else f"{name}.to({as_type})"

    def times_grad(self, slope: Expr) -> str:
        """The chain rule. A hidden entry has no gradient, whatever its slope."""
        product = f"grad * {self.value(slope, 'tl.float32')}"
        return product if slope.op == "const" else f"tl.where(grad == 0, 0.0, {product})"

    def add_grad(self, load: Expr, slope: Expr) -> None:
        term = self.times_grad(slope)
        along_q, along_kv = load.variables & {"q", "row", "score"}, load.variables & {"kv", "score"}
        if not along_q and not along_kv:
            term = f"tl.sum({term})"
        elif not along_q or not along_kv:
            term = f"tl.sum({term}, {1 if along_q else 0}, keep_dims=True)"
        term, start, offset = self._assign(term), self.signature.operands[load.value].start, "0"
        for axis, index in enumerate(self._indices(load)):
            offset = f"({offset}) * inputs[{start + 2 + axis}] + {index}"
        address = f"inputs[{start + 1}] + ({offset})"
        self.lines.append(f'tl.atomic_add({address}, {term}, {term} != 0, sem="relaxed")')

    def _assign(self, code: str) -> str:
        name = f"x{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        return name

    def _type(self, *nodes: Expr) -> str:
        """The type that holds the values of all `nodes`, which are of one kind or else all not floats."""
        if all(node.dtype == nodes[0].dtype != torch.int64 for node in nodes):
            return _TYPES[nodes[0].dtype]
        return "tl.int32" if max(self._bounds[node] for node in nodes) < _INT32 else "tl.int64"

    def _bound(self, node: Expr) -> int:
        bounds = [self._bounds.get(arg, _INT64) for arg in node.args]
        match node.op:
            case "var":
                return INDEX_LIMIT
            case "const":
                return abs(node.value)
            case "scalar":
                return _INT64 if self.signature.large_scalars[node.value] else INDEX_LIMIT
            case "load":
                return 2 ** (8 * self.signature.operands[node.value].dtype.itemsize)
            case "add" | "sub":
                return sum(bounds)
            case "mul":
                return math.prod(bounds)
            case "floordiv" if node.args[1].op == "const":
                return bounds[0] // max(bounds[1], 1) + 1
            case "mod":
                return bounds[1]
            case "and" | "or" | "xor" | "not":
                return 2 ** max(bounds).bit_length()
            case "floordiv" | "min" | "max" | "neg" | "abs" | "floor" | "where" | "cast":
                return max(bounds)
        return _INT64

    def _indices(self, load: Expr) -> list[str]:
        operand = self.signature.operands[load.value]
        offset_type = "tl.int64" if operand.large else "tl.int32"
        return [
            f"within({self.value(index)}, inputs[{operand.start + 2 + axis}]).to({offset_type})"
            for axis, index in enumerate(load.args)
        ]

    def _code(self, node: Expr) -> str:
        match node.op:
            case "var":
                return "score" if node.value == "score" else f"at[{_AT.index(node.value)}]"
            case "const":
                number = node.value if math.isfinite(node.value) else f'float("{node.value}")'
                return f"tl.full((), {number}, {self._type(node)})"
            case "scalar":
                return f"inputs[{node.value}]"
            case "load":
                start = self.signature.operands[node.value].start
                strided = enumerate(self._indices(node), start + 2 + len(node.args))
                terms = [f"{index} * inputs[{stride}]" for stride, index in strided]
                return f"tl.load(inputs[{start}] + ({' + '.join(terms) or 0}))"
            case "cast":
                return self.value(node.args[0])
            case "round":
                if node.value not in _ROUNDED:
                    raise ValueError(f'The Triton kernel cannot score in {node.value}. Use kernel="aten".')
                return f"narrow({self.value(node.args[0])}, {_ROUNDED[node.value]}).to(tl.float32)"
            case "where":
                condition, *branches = node.args
                first, second = (self.value(x, self._type(node)) for x in branches)
                return f"tl.where({self.value(condition)}, {first}, {second})"
        return self._pointwise(node)

    def _pointwise(self, node: Expr) -> str:
        op, last, real = node.op, node.args[-1], node.args[0].dtype.is_floating_point
        if real:
            working = self._type(last)
        elif op in _REAL:
            working = "tl.float32"
        else:
            working = self._type(node, *node.args)
            working = "tl.int32" if working == "tl.int1" and op not in _LOGIC else working
        args = [self.value(arg, working) for arg in node.args]
        number = last.value if last.op == "const" else None
        if op == "floor" and not real:
            return args[0]
        if op == "pow" and number in (1, 2, 3, 4):
            return " * ".join([args[0]] * int(number))
        if op in ("floordiv", "mod") and not real and number and number > 0 and number.bit_count() == 1:
            return f"{args[0]} & {number - 1}" if op == "mod" else f"{args[0]} >> {number.bit_length() - 1}"
        exact = op in _EXACT and working == "tl.float32" and "score" not in node.variables
        return (_EXACT if exact else _OPS)[op].format(*args)
