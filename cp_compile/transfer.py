"""Copies between the host and a device that leave the device's queue running."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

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


class Download:
    """Tensors of one device on their way to the host, behind the work that is queued so far."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        #: Valid once `has_arrived`.
        self.tensors = [x.to("cpu", non_blocking=True) for x in tensors]
        device = tensors[0].device
        self._event = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()
