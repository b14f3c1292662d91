"""Order-sensitive checksums of tensors' values, computed where they lie, and once a step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.comm.transfer import Download, upload
from cp_compile.compat.autograd import in_backward
from cp_compile.compat.tensors import uncounted, write_count

CHUNK = 1 << 18  # words at a time, which bounds the scratch memory
#: The weights of chunk c are those of the first, times ``1 + c * STRIDE``.
STRIDE = 2 * 0x2545F491
_WORDS = {1: torch.uint8, 2: torch.int16}


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return upload(torch.randint(-(2**63), 2**63 - 1, (CHUNK,), generator=generator, device="cpu") | 1, device)


def _words(x: Tensor) -> Tensor:
    """The values in logical order, whatever the strides."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(_WORDS.get(x.element_size(), torch.int32))


def is_fused(x: Tensor) -> bool:
    return x.is_cuda


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """An int64 for each of `tensors`, which lie on one device."""
    weights = _weights(tensors[0].device)
    if is_fused(weights):
        from cp_compile.comm import fused_checksums  # Triton exists on Linux only

        return fused_checksums.checksums(list(map(_words, tensors)), weights, STRIDE)
    totals = weights.new_zeros(len(tensors))
    for total, x in zip(totals, tensors):
        for number, chunk in enumerate(_words(x).split(CHUNK)):
            total.add_((chunk * weights[: len(chunk)]).sum(), alpha=1 + number * STRIDE)
    return totals


class Checksum:
    """Of one tensor at one time. It may still be on its way from the device."""

    def __init__(self, x: Tensor, source: Download | int, place: int = 0) -> None:
        self._tensor, self._version = weakref.ref(x), write_count(x)
        self._source, self._place = source, place

    @staticmethod
    def start(tensors: Sequence[Tensor]) -> list[Checksum]:
        """One kernel and one copy for each device."""
        found: dict[int, Checksum] = {}
        with uncounted():
            for device in {x.device for x in tensors}:
                batch = [x for x in tensors if x.device == device]
                download = Download(checksums(batch))
                found |= {id(x): Checksum(x, download, place) for place, x in enumerate(batch)}
        return [found[id(x)] for x in tensors]

    @property
    def awaited(self) -> Download | None:
        return self._source if isinstance(self._source, Download) and not self._source.is_done else None

    @property
    def value(self) -> int:
        return self._source if isinstance(self._source, int) else self._source.numbers[self._place]

    def holds_for(self, x: Tensor) -> bool:
        return self._tensor() is x and write_count(x) == self._version


class ChecksumCache:
    """What is known of tensors within one step: a chain of different calls that pass shards on, and its backward pass.

    A write through ``.data``, numpy or a collective leaves no trace on a tensor. So nothing is trusted for longer.
    """

    def __init__(self) -> None:
        self._calls: set[Hashable] = set()
        self._is_over = False
        self._checksums: dict[int, Checksum] = {}
        #: What was worked out from tensors, under a key that holds their `Checksum` objects.
        self.derived: dict[Hashable, Any] = {}

    def begin_call(self, call: Hashable, takes_shards: bool) -> bool:
        """`call` names a graph and its parameters. Returns whether it begins a step."""
        if (self._is_over or call in self._calls or not takes_shards) and not in_backward():
            self._is_over = False
            for known in (self._calls, self._checksums, self.derived):
                known.clear()
        is_first = not self._calls
        self._calls.add(call)
        return is_first

    def end_chain(self) -> None:
        """The next call outside a backward pass begins a step."""
        self._is_over = True

    def find(self, x: Tensor) -> Checksum | None:
        known = self._checksums.get(id(x))
        return known if known and known.holds_for(x) and not x.is_inference() else None  # those count no writes

    def checksums(self, tensors: Sequence[Tensor]) -> list[Checksum]:
        """Sums only those that are new, or have been written to."""
        if new := {id(x): x for x in tensors if not self.find(x)}:
            self._checksums.update(zip(new, Checksum.start(list(new.values()))))
        return [self._checksums[id(x)] for x in tensors]

    def vouch(self, x: Tensor, name: int) -> None:
        """`x` was computed from what the ranks agree on, so its `name` can stand for its values."""
        self._checksums[id(x)] = Checksum(x, name)
