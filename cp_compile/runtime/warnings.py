"""Warns of work that is not divided, once in each process."""

import warnings

from cp_compile.comm.state import process_state
from cp_compile.errors import FallbackError, ShardingWarning


class Warned(set[str]):
    """The warnings that this process has given."""


def warn_once(message: str, key: str | None = None) -> None:
    warned = process_state.part(Warned)
    if (key or message) not in warned:
        warned.add(key or message)
        warnings.warn(f"cp_compile: {message}", ShardingWarning, stacklevel=2)


def report(message: str, is_strict: bool, key: str | None = None) -> None:
    if is_strict:
        raise FallbackError(f"cp_compile: {message} Set strict=False to allow that.")
    warn_once(f"{message} The result is right, but costs time and memory.", key)
