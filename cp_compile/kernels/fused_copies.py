"""The Triton kernels behind `copies`. A program takes `BLOCK` rows of one head, of all the tensors.

A tensor is passed as its pointer and three strides. A payload is its table, and the message as each field's type.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cp_compile.kernels import wire
from cp_compile.kernels.flash.arithmetic import LOWEST, narrow
from cp_compile.kernels.wire import Payload, Piece

BLOCK = tl.constexpr(wire.BLOCK)
ALIGNMENT = tl.constexpr(wire.ALIGNMENT)


def pack(tensors: Sequence[Tensor], payload: Payload) -> None:
    _launch(pack_kernel, tensors, [_payload(payload)], variant=[payload.packing.record.fields])


def combine(targets: Sequence[Tensor], pieces: Sequence[Piece], payloads: Sequence[Payload], merges: bool) -> None:
    boxes = tuple([tuple(map(_hidden, (*piece[1:], *piece.tensors[0].shape[:3]))) for piece in pieces])
    terms = tuple([tuple(map(_strided, piece.tensors)) for piece in pieces])
    variant = [merges, *(x.packing.record.fields for x in payloads), *map(_layouts, terms)]
    args = terms or None, boxes or None, tuple(map(_payload, payloads)) or None, merges
    _launch(combine_kernel, targets, args, variant)


@functools.lru_cache(maxsize=256)
def _compiled(*signature: Hashable) -> list[Any]:
    """Room for a compiled kernel. Having Triton find it again takes longer than all the rest of a launch."""
    return []


def _layouts(tensors: Sequence[tuple[Any, ...]]) -> Hashable:
    return tuple([(x[0].dtype, x[0].data_ptr() % 16, x[1:]) for x in tensors])


def _launch(kernel: Any, tensors: Sequence[Tensor], args: Sequence[Any], variant: Sequence[Hashable]) -> None:
    """`variant` is all that Triton specialises on in `args`. Messages and tables are whole allocations, so aligned."""
    first, strided = tensors[0], tuple(map(_strided, tensors))
    batch, heads, rows = first.shape[:3]
    grid = batch * heads * -(-rows // wire.BLOCK), 1, 1
    if not grid[0]:
        return
    widths = tuple([x.shape[3] if x.ndim == 4 else 0 for x in tensors])
    slot = _compiled(kernel is pack_kernel, first.get_device(), widths, _layouts(strided), *variant)
    with torch.cuda.device_of(first):
        if slot:
            slot[0][grid](strided, batch, heads, rows, widths, *args)
        elif compiled := kernel[grid](strided, batch, heads, rows, widths, *args, num_warps=8):  # not if interpreted
            slot.append(compiled)


def _hidden(number: int) -> int:
    """Triton compiles again if a number in a tuple is 1 or a multiple of 16. This one is neither."""
    return 2 * number + 3


def _strided(x: Tensor) -> tuple[Any, ...]:
    if x.ndim == 3:
        return x, *map(_hidden, x.stride())
    if x.stride(3) != 1 and x.shape[3] > 1:
        x = x.contiguous()  # a piece, never a target
    return x, *x.stride()[:3]


def _payload(payload: Payload) -> tuple[Tensor, ...]:
    return payload.packing.table, *(payload.message.view(field.dtype) for field in payload.packing.record.fields)


@triton.jit
def _shown(number: tl.tensor) -> tl.tensor:
    return (number - 3) >> 1


@triton.constexpr_function
def _columns(width: int) -> int:
    return 1 << (width - 1).bit_length()


@triton.jit
def _locate(batches: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """This program's batch entry, head and block of rows."""
    program = tl.program_id(0)
    return program // heads % batches, program % heads, program // heads // batches


@triton.jit
def _within(rows: tl.tensor, count: tl.tensor, has_any: tl.tensor) -> tl.tensor:
    """The interpreter of Triton 3.9 would broadcast the scalar `has_any` as an integer, which no mask may be."""
    return (rows >= 0) & (rows < tl.where(has_any, count, 0))


@triton.jit
def _spread(starts: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """From the address of each row to those of its entries, and their mask. Width 0 stands for one number a row."""
    if WIDTH == 0:
        place = starts, inside
    else:
        columns = tl.arange(0, _columns(WIDTH))[None, :]
        place = starts[:, None] + columns, inside[:, None] & (columns < WIDTH)
    return place


@triton.jit
def _in_tensor(x: tl.tuple, at: tl.tuple, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    batch, head, rows = at[0].to(tl.int64), at[1].to(tl.int64), at[2].to(tl.int64)
    if WIDTH == 0:
        offsets = batch * _shown(x[1]) + head * _shown(x[2]) + rows * _shown(x[3])
    else:
        offsets = batch * x[1] + head * x[2] + rows * x[3]
    return _spread(x[0] + offsets, inside, WIDTH)


@triton.jit
def _in_piece(x: tl.tuple, box: tl.tuple, at: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    batch, head, rows = at[0] - _shown(box[0]), at[1] - _shown(box[1]), at[2] - _shown(box[2])
    inside = (batch >= 0) & (batch < _shown(box[3])) & (head >= 0) & (head < _shown(box[4]))
    return _in_tensor(x, (batch, head, rows), _within(rows, _shown(box[5]), inside), WIDTH)


@triton.jit
def _in_run(
    payload: tl.tuple, run: tl.tensor, at: tl.tuple, batches: tl.tensor, WIDTHS: tl.constexpr, FIELD: tl.constexpr
) -> tl.tuple:
    """See `wire.Record` and `wire.Packing`. Sizes count in units of the alignment, which shows it to Triton."""
    entry = payload[0] + run
    rows, head, heads = at[2] - tl.load(entry), at[1] - tl.load(entry + 2), tl.load(entry + 3)
    inside = _within(rows, tl.load(entry + 1), (head >= 0) & (head < heads))
    start, record = tl.load(entry + 4) // ALIGNMENT, 0
    for field in tl.static_range(len(WIDTHS)):
        item = payload[1 + field].dtype.element_ty.primitive_bitwidth // 8
        size = tl.cdiv(batches * heads * ((WIDTHS[field] + (WIDTHS[field] == 0)) * item), ALIGNMENT)
        record += size
        if field < FIELD:
            start += size
    message = payload[1 + FIELD]
    per_unit: tl.constexpr = ALIGNMENT * 8 // message.dtype.element_ty.primitive_bitwidth
    slot = (at[0] * heads + head) * (WIDTHS[FIELD] + (WIDTHS[FIELD] == 0))
    return _spread(message + (start + rows * record) * per_unit + slot, inside, WIDTHS[FIELD])


@triton.jit
def _store(place: tl.tuple, x: tl.tensor) -> None:
    tl.store(place[0], narrow(x, place[0].dtype.element_ty), place[1])


@triton.jit
def _load(place: tl.tuple, outside: tl.constexpr) -> tl.tensor:
    return tl.load(place[0], place[1], outside).to(tl.float32)


@triton.jit(do_not_specialize=["batches", "heads", "length"])
def pack_kernel(
    tensors: tl.tuple, batches: tl.tensor, heads: tl.tensor, length: tl.tensor, WIDTHS: tl.constexpr, payload: tl.tuple
) -> None:
    batch, head, block = _locate(batches, heads)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    at, first, last = (batch, head, rows), tl.load(payload[0] + 2 * block), tl.load(payload[0] + 2 * block + 1)
    for field in tl.static_range(len(WIDTHS)):
        x = _load(_in_tensor(tensors[field], at, _within(rows, length, first < last), WIDTHS[field]), 0.0)
        for run in range(first, last, 5):
            _store(_in_run(payload, run, at, batches, WIDTHS, field), x)


@triton.jit
def _include(state: tl.tuple, place: tl.tuple, lse_place: tl.tuple, MERGES: tl.constexpr) -> tl.tuple:
    total, peak, weight = state
    if MERGES:
        lse = _load(lse_place, float("-inf"))
        new_peak = tl.maximum(peak, lse)
        old, new = tl.exp(peak - new_peak), tl.exp(lse - new_peak)
        state = total * old[:, None] + _load(place, 0.0) * new[:, None], new_peak, weight * old + new
    else:
        state = total + _load(place, 0.0), peak, weight
    return state


@triton.jit(do_not_specialize=["batches", "heads", "length"])
def combine_kernel(
    targets: tl.tuple,
    batches: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    WIDTHS: tl.constexpr,
    pieces: tl.tuple,
    boxes: tl.tuple,
    payloads: tl.tuple,
    MERGES: tl.constexpr,
) -> None:
    batch, head, block = _locate(batches, heads)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    at = batch, head, rows
    LSE: tl.constexpr = len(WIDTHS) - 1
    for field in tl.static_range(1 if MERGES else len(WIDTHS)):
        target, zeros = _in_tensor(targets[field], at, rows < length, WIDTHS[field]), tl.zeros((BLOCK,), tl.float32)
        state = tl.zeros(target[0].shape, tl.float32), zeros + LOWEST, zeros
        if pieces is not None:
            for i in tl.static_range(len(pieces)):
                place = _in_piece(pieces[i][field], boxes[i], at, WIDTHS[field])
                state = _include(state, place, _in_piece(pieces[i][LSE], boxes[i], at, WIDTHS[LSE]), MERGES)
        if payloads is not None:
            for i in tl.static_range(len(payloads)):
                for run in range(tl.load(payloads[i][0] + 2 * block), tl.load(payloads[i][0] + 2 * block + 1), 5):
                    state = _include(
                        state,
                        _in_run(payloads[i], run, at, batches, WIDTHS, field),
                        _in_run(payloads[i], run, at, batches, WIDTHS, LSE),
                        MERGES,
                    )
        total, peak, weight = state
        tl.debug_barrier()  # a target may be a piece, and several threads may read one entry
        if MERGES:
            total *= tl.where(weight == 0, 0.0, 1 / weight)[:, None]
            _store(_in_tensor(targets[LSE], at, rows < length, 0), peak + tl.log(weight))
        _store(target, total)
