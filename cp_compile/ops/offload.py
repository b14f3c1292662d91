"""Ops that move a saved activation to the host and back. Each copy has a start and a finish, with work between.

An accelerator copies to pinned memory, on a side stream. A CPU has no other memory, so its copy is a temporary file.
"""

import tempfile

import torch
from torch import Tensor

from cp_compile.comm.state import process_state
from cp_compile.ir.sizes import dim_order
from cp_compile.ops.library import define, new_token


class _SideStreams(dict[torch.device, torch.Stream]):
    def __missing__(self, device: torch.device) -> torch.Stream:
        return self.setdefault(device, torch.Stream(device))


def _like(x: Tensor, device: torch.device | str, **options: bool) -> Tensor:
    return torch.empty_permuted(x.shape, dim_order(x), dtype=x.dtype, device=device, **options)  # type: ignore[arg-type]


def _start_copy(target: Tensor, source: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return target.copy_(source)
    stream = process_state.part(_SideStreams)[device]
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        return target.copy_(source, non_blocking=True)


def _finish_copies(device: torch.device) -> None:
    """The host does not wait."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).wait_stream(process_state.part(_SideStreams)[device])


def _in_a_file(x: Tensor) -> Tensor:
    """Mapped, so that none of it is in the process's memory until it is read."""
    order = dim_order(x)
    in_memory = x.permute(order).contiguous()
    with tempfile.NamedTemporaryFile() as file:
        in_memory.view(-1).view(torch.uint8).numpy().tofile(file)
        file.flush()
        mapped = torch.from_file(file.name, shared=False, size=x.numel(), dtype=x.dtype, device="cpu")
    return mapped.view(in_memory.shape).movedim(list(range(x.ndim)), order)


def _start_offload(x: Tensor, token: Tensor | None) -> list[Tensor]:
    host = _in_a_file(x) if x.is_cpu else _start_copy(_like(x, "cpu", pin_memory=True), x, x.device)
    return [host, new_token(x)]


def _finish_offload(x: Tensor, host: Tensor, token: Tensor | None) -> list[Tensor]:
    _finish_copies(x.device)
    return [new_token(x)]


def _start_reload(host: Tensor, arrival: Tensor, token: Tensor | None) -> list[Tensor]:
    return [_start_copy(_like(host, arrival.device), host, arrival.device), new_token(arrival)]


def _finish_reload(x: Tensor, token: Tensor | None) -> list[Tensor]:
    _finish_copies(x.device)
    return [x.clone(), new_token(x)]


start_offload = define(
    "start_offload(Tensor x, Tensor? token) -> Tensor[]", _start_offload, lambda x, _: [_like(x, "cpu"), new_token(x)]
)
#: It reads `x` so that nothing takes over its memory sooner. Its token is the `arrival` of `start_reload`.
finish_offload = define(
    "finish_offload(Tensor x, Tensor host, Tensor? token) -> Tensor[]", _finish_offload, lambda x, *_: [new_token(x)]
)
start_reload = define(
    "start_reload(Tensor host, Tensor arrival, Tensor? token) -> Tensor[]",
    _start_reload,
    lambda host, arrival, _: [_like(host, arrival.device), new_token(arrival)],
)
#: It gives a copy, since an op's result may not be its operand.
finish_reload = define(
    "finish_reload(Tensor x, Tensor? token) -> Tensor[]", _finish_reload, lambda x, _: [x.clone(), new_token(x)]
)
OFFLOADS, RELOADS = (start_offload, finish_offload), (start_reload, finish_reload)
