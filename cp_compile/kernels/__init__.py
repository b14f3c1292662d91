"""Attention of one query buffer over one key buffer, on one device. Knows no ranks."""

import functools
import importlib
from typing import Any


@functools.cache
def with_triton(name: str) -> Any:
    """A module of this package that imports Triton, which exists on Linux only."""
    return importlib.import_module(f"{__name__}.{name}")
