"""Rules that users write for their own ops."""

from typing import Any

from cp_compile.passes.sharding import factors

#: Each registered op's equation. They are part of the compile cache's key.
EQUATIONS: dict[str, str] = {}


def register_rule(op: Any, equation: str) -> None:
    """Say along which dimensions a custom op can run shard by shard.

    `op` is an operator or its name, such as ``"mylib::rms_norm"``. `equation` names the dimensions of each
    tensor argument and result, as in ``"... _, _ -> ... _"``. Dimensions with one name are sharded together.
    ``_`` must stay replicated, and ``...`` stands for any number of dimensions. A result that lacks a name is
    taken to be a sum over it. Register the op's backward op too, if it has its own.
    """
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    name = name or (op.name() if hasattr(op, "overloadpacket") else None)
    if not name or "::" not in name or not isinstance(equation, str) or equation.count("->") != 1:
        raise ValueError(
            f"register_rule takes a custom op and an equation such as 'b s _, _ -> b s _', not {op!r} and {equation!r}."
        )
    EQUATIONS[name] = equation
    factors.equation(name, equation)
