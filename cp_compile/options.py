"""The settings, and where they come from: a decorator, then ``options=``, `config`, and the environment."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_compile.compat.inductor import inductor_config, inductor_options
from cp_compile.ir import regions
from cp_compile.ir.spec import Machine

Parser = Callable[[Any], Any]


def _one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if (text := str(value).strip().lower().replace("-", "_")) not in choices:
            raise ValueError("one of " + ", ".join(map(repr, choices)))
        return text

    return parse


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("True or False")
    return text in ("true", "1", "yes", "on")


def _positive(kind: type) -> Parser:
    def parse(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            if 0 < (number := kind(str(value))) < math.inf:
                return number
        raise ValueError("a positive whole number" if kind is int else "a positive number")

    return parse


def _bytes(value: Any) -> int:
    found = re.fullmatch(r"(.*?)\s*(?:([kmgt])(i?)b?|b)?", str(value).strip().lower())
    with contextlib.suppress(ValueError):
        number, prefix, is_binary = found.groups() if found else ("", None, None)
        unit = (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
        if 1 <= (count := float(number) * unit) < math.inf:
            return int(count)
    raise ValueError('a positive number of bytes, or a text such as "40GiB"')


def _mesh(value: Any) -> dist.ProcessGroup | DeviceMesh:
    if isinstance(value, DeviceMesh) and value.ndim > 1:
        return value
    if isinstance(value, DeviceMesh) and value.ndim == 1:
        return value.get_group()
    if not isinstance(value, dist.ProcessGroup):
        raise ValueError('a process group that this rank is in, or a DeviceMesh such as mesh["cp"]')
    return value


def _setting(default: Any, parse: Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


#: Attention FLOP/s per rank, bytes/s inside and between nodes, seconds per exchange, and bytes/s in memory.
_CPU = (5e10, 1.5e9, 1e9, 2e-4, 1e10)
_ACCELERATOR = (4e14, 2e11, 4e10, 2e-5, 2.5e12)


@dataclass(frozen=True)
class Settings:
    """See docs/options.md."""

    strategy: str = _setting("auto", _one_of("auto", "ring", "all_gather", "all_to_all", "hybrid"))
    mesh: Any = _setting(None, _mesh)
    kernel: str = _setting("auto", _one_of("auto", "triton", "aten"))
    outputs: str = _setting("auto", _one_of("auto", "full", "sharded"))
    strict: bool = _setting(False, _flag)
    chunk_logits: bool = _setting(True, _flag)
    share_prefixes: bool = _setting(True, _flag)
    memory_budget: int | None = _setting(None, _bytes)
    compiler: str = _setting("inductor", _one_of("inductor", "eager"))
    timeout: float | None = _setting(None, _positive(float))
    gather_timeout: float = _setting(60.0, _positive(float))
    ranks_per_node: int | None = _setting(None, _positive(int))
    flops: float | None = _setting(None, _positive(float))
    intra_node_bandwidth: float | None = _setting(None, _positive(float))
    inter_node_bandwidth: float | None = _setting(None, _positive(float))
    latency: float | None = _setting(None, _positive(float))
    memory_bandwidth: float | None = _setting(None, _positive(float))

    def machine(self, device: torch.device, ranks_per_node: int) -> Machine:
        given = self.flops, self.intra_node_bandwidth, self.inter_node_bandwidth, self.latency, self.memory_bandwidth
        defaults = _CPU if device.type == "cpu" else _ACCELERATOR
        return Machine(self.ranks_per_node or ranks_per_node, *(x or y for x, y in zip(given, defaults)))


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def unknown_option(name: str, others: Mapping[str, Any] | None = None) -> str:
    close = difflib.get_close_matches(name, [*_FIELDS, *(others or ())], 1)
    return (
        f"cp_compile has no option {name!r}. {f'Did you mean {close[0]!r}? ' if close else ''}"
        f"The options are {', '.join(_FIELDS)}{', and those of torch._inductor.list_options()' if others else ''}."
    )


def is_ours(name: str) -> bool:
    return name.lower() in _FIELDS


def parse(options: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Checked values. None leaves an option to the next source."""
    parsed = {}
    for name, value in options.items():
        if not is_ours(name):
            raise ValueError(unknown_option(name))
        try:
            if value is not None:
                parsed[name.lower()] = _FIELDS[name.lower()].metadata["parse"](value)
        except ValueError as expected:
            raise ValueError(f"cp_compile: {where or name} is {value!r}, but must be {expected}.") from None
    return parsed


_VARIABLES = {name: f"CP_COMPILE_{name.upper()}" for name in _FIELDS}


class Config:
    """The process's settings, as attributes. A change takes effect on the next call."""

    _values: dict[str, Any]

    def __init__(self) -> None:
        object.__setattr__(self, "_values", {})

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(unknown_option(name))
        return getattr(resolve({}), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not is_ours(name):
            raise AttributeError(unknown_option(name))
        parsed = parse({name: value})
        self._values.pop(name.lower(), None)
        self._values.update(parsed)

    def __dir__(self) -> list[str]:
        return [*_FIELDS, "patch"]

    def __repr__(self) -> str:
        return repr(resolve({})).replace("Settings", "config", 1)

    @contextlib.contextmanager
    def patch(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Iterator[None]:
        """Change settings within a ``with`` block or a decorated function."""
        before = dict(self._values)
        self._values.update(parse({**(changes or {}), **more}))
        try:
            yield
        finally:
            object.__setattr__(self, "_values", before)


config = Config()


def ambient() -> dict[str, Any]:
    """What `config` and the environment set."""
    values: dict[str, Any] = {}
    for name, variable in _VARIABLES.items():
        if text := os.environ.get(variable):
            values |= parse({name: text}, variable)
    return values | config._values


def resolve(options: Mapping[str, Any]) -> Settings:
    """The settings in force under parsed `options`, where the caller stands."""
    return Settings(**ambient() | dict(options) | dict(regions.enclosing.get()))


def split_options(mode: str | None, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and Inductor's."""
    ours = {name: x for name, x in options.items() if is_ours(name)}
    theirs = {name: x for name, x in options.items() if name not in ours}
    for name in theirs:
        if name.replace("-", "_") not in (known := inductor_config.get_config_copy()):
            raise ValueError(unknown_option(name, known))
    return parse(ours), inductor_options(mode, theirs)
