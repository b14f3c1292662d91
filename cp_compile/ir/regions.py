"""How a decorator's options reach the backend: on the graph's nodes, or around the call of the graph."""

from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from torch.fx import Node

_options: dict[str, dict[str, Any]] = {}

#: The options of the decorated calls in progress that are not part of a graph.
enclosing: ContextVar[Mapping[str, Any]] = ContextVar("cp_compile.enclosing", default=MappingProxyType({}))


def annotation(options: dict[str, Any]) -> dict[str, bool]:
    """For ``torch.fx.traceback.annotate``, which takes constants only."""
    key = next((key for key, known in _options.items() if known == options), f"cp_compile.{len(_options)}")
    _options[key] = options
    return {key: True}


def options_at(node: Node) -> dict[str, Any]:
    """What the decorators around the node's source line set. The innermost wins."""
    return {name: x for key in node.meta.get("custom", ()) for name, x in _options.get(key, {}).items()}
