"""Rules that users write for their own ops."""

from cp_compile.passes.sharding import factors

#: Each registered op's equation. They are part of the compile cache's key.
EQUATIONS: dict[str, str] = {}


def register_op(name: str, equation: str) -> None:
    EQUATIONS[name] = equation
    factors.equation(name, equation)
