"""Copies between the host and a device that leave the device's queue running."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, to be kept beyond the call that made it."""
    if device.type != "cuda":
        return x.to(device)
    stream = torch.cuda.current_stream(device)

    def copy() -> Tensor:
        with torch.cuda.stream(stream):
            return x.pin_memory().to(device, non_blocking=True)

    if stream == torch.cuda.default_stream(device):
        return copy()
    # CUDA graphs warm up on a side stream, and what this thread allocates meanwhile is theirs to overwrite.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(copy).result()


def event_behind(x: Tensor) -> torch.Event | None:
    """It happens once the device of `x` has done the work that is queued so far."""
    return None if x.is_cpu else torch.accelerator.current_stream(x.device).record_event()


class Download:
    """A tensor on its way to the host."""

    def __init__(self, x: Tensor) -> None:
        #: Valid once it `is_done`.
        self.tensor = x.to("cpu", non_blocking=True, copy=True)
        self._event = event_behind(x)

    @property
    def is_done(self) -> bool:
        """As far as the host has seen."""
        return self._event is None

    def poll(self) -> bool:
        if self._event is not None and self._event.query():
            self._event = None
        return self.is_done

    @functools.cached_property
    def numbers(self) -> Any:
        assert self.is_done
        return self.tensor.tolist()


def is_on_host(x: Tensor) -> bool:
    return x.is_cpu
