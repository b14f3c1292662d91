"""`checksum.checksums` of any number of tensors as one Triton kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from cp_compile.comm.transfer import upload

_BLOCK, _MOST_LANES = 1024, 1024


def checksums(words: Sequence[Tensor], weights: Tensor, stride: int) -> Tensor:
    """`words` are flat tensors of uint8, int16 or int32."""
    rows = [(x.data_ptr(), len(x), x.element_size()) for x in words]
    table, totals = upload(torch.tensor(rows, device="cpu"), weights.device), weights.new_zeros(len(words))
    lanes = min(_MOST_LANES, 1 + max(map(len, words)) // _BLOCK)
    with torch.cuda.device_of(weights):
        checksum_kernel[len(words), lanes](table, weights, totals, len(weights), stride, _BLOCK)
    return totals


@triton.jit
def checksum_kernel(
    table: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums every few blocks of one tensor. Integer sums do not depend on their order."""
    row = table + 3 * tl.program_id(0)
    address, count, size = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    total = tl.zeros((BLOCK,), tl.int64)
    for start in range(tl.program_id(1).to(tl.int64) * BLOCK, count, tl.num_programs(1).to(tl.int64) * BLOCK):
        index = tl.arange(0, BLOCK).to(tl.int64) + start
        if size == 1:
            x = tl.load(address.to(tl.pointer_type(tl.uint8)) + index, index < count, 0).to(tl.int64)
        elif size == 2:
            x = tl.load(address.to(tl.pointer_type(tl.int16)) + index, index < count, 0).to(tl.int64)
        else:
            x = tl.load(address.to(tl.pointer_type(tl.int32)) + index, index < count, 0).to(tl.int64)
        total += x * tl.load(weights + index % CHUNK) * (1 + index // CHUNK * STRIDE)
    tl.atomic_add(totals + tl.program_id(0), tl.sum(total), sem="relaxed")
