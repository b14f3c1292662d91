"""What the package raises and warns of, and where in the user's code."""

import sys
import traceback
from collections.abc import Iterable
from typing import Any


class RankMismatchError(RuntimeError):
    """The ranks of a group are not running the same program on the same data."""


class RankFailureError(RuntimeError):
    """Another rank of the group has died, raised or stalled. The group cannot be used again."""


class FallbackError(RuntimeError):
    """Under ``strict=True``, an activation would have been gathered."""


class MemoryBudgetError(RuntimeError):
    """No plan keeps the activations within ``memory_budget``."""


class ShardingWarning(UserWarning):
    """Results are right, but some work or memory is not divided among the ranks."""


_NOT_THE_USERS = {"torch", "cp_compile", *sys.stdlib_module_names}


def users_line(stack: Iterable[tuple[Any, int]] | None = None) -> str:
    """The innermost frame outside torch and us, as ``file:line``. By default it is of this thread."""
    for frame, line in traceback.walk_stack(None) if stack is None else stack:
        package, file = str(frame.f_globals.get("__name__")).split(".")[0], frame.f_code.co_filename
        is_generated = file.startswith("<") or package == "None" or "async_compile" in frame.f_globals
        if package not in _NOT_THE_USERS and not is_generated:
            return f"{file}:{line}"
    return "an unknown line"
