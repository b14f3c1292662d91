"""An order-sensitive checksum of tensors' values, computed where they lie."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 18  # words at a time, which bounds the scratch memory
_WORDS = {1: torch.uint8, 2: torch.int16}
_ODD = 0x2545F4914F6CDD1D


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(-(2**63), 2**63 - 1, (_CHUNK,), generator=generator, device="cpu") | 1).to(device)


def checksum(x: Tensor) -> Tensor:
    """One int64 on `x`'s device. It depends on the values in logical order, not on the strides."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    if flat.numel() == 0:
        return total
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(x.element_size(), torch.int32))
    for chunk in words.split(_CHUNK):
        total = total * _ODD + (chunk * _weights(x.device)[: len(chunk)]).sum()
    return total


def checksums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack([checksum(x).to(device, non_blocking=device.type != "cpu") for x in tensors])
