"""Packing, merging and checksums, as ops and as Triton kernels: on a GPU if there is one, else in the interpreter."""

import math
import random

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE

from cp_compile.comm import checksum
from cp_compile.kernels import accumulator, copies
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.wire import Field, Packing, Payload, Piece, Record

pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter", "ignore:::triton.language")
SHAPE = 2, 3, 150


@pytest.fixture(params=[False, True], ids=["ops", "fused"], autouse=True)
def _either_way(request, monkeypatch):
    for module in (copies, checksum):
        monkeypatch.setattr(module, "is_fused", lambda x: request.param)


def span(size):
    start = random.randrange(size)
    return start, random.randint(1, size - start)


def payload_of(fields, spans):
    """An empty one. Its message begins with somebody else's bytes."""
    record, runs, offset = Record(SHAPE[0], fields), [], 32
    for (row, rows), (head, heads) in spans:
        runs.append((row, rows, head, heads, offset))
        offset += rows * record.nbytes(heads)
    message = torch.full((offset,), 255, dtype=torch.uint8, device=DEVICE)
    return Payload(message, Packing(record, np.array(runs), SHAPE[2], DEVICE))


def randn(shape, field):
    return torch.randn(*shape, *field.shape, device=DEVICE).to(field.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_what_is_packed_comes_out_again(dtype):
    fields = Field((5,), dtype), Field((), torch.float32), Field((16,), dtype)
    tensors = [randn(SHAPE, field).transpose(0, 2).contiguous().transpose(0, 2) for field in fields]
    tensors[0][0, 0, :3, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    payload = payload_of(fields, [((70, 80), (0, 3)), ((0, 70), (1, 2)), ((0, 70), (0, 1))])
    copies.pack(tensors, payload)
    assert payload.message[:32].eq(255).all()
    unpacked = [torch.empty_like(x) for x in tensors]
    copies.unpack(unpacked, payload)
    torch.testing.assert_close(unpacked, tensors, rtol=0, atol=0, equal_nan=True)


def random_terms(result):
    """Adds pieces and payloads to `result`, and returns a copy of each box."""
    boxes = []
    for number in range(random.randint(0, 2 * accumulator.PENDING)):
        if random.random() < 0.4:
            term = payload_of(result.fields, [(span(SHAPE[2]), span(SHAPE[1])) for _ in range(3)])
            pieces = list(term.packing.pieces(term.message))
        else:
            starts, sizes = ((0, 0, 0), SHAPE) if number == 0 and random.random() < 0.5 else zip(*map(span, SHAPE))
            pieces = [term := Piece([randn(sizes, field) for field in result.fields], *starts)]
        for piece in pieces:
            for x, field in zip(piece.tensors, result.fields):
                x.copy_(randn(x.shape[:3], field))
            if result.merges:
                out, lse = piece.tensors
                blind = torch.rand_like(lse) < 0.2
                lse.mul_(50).masked_fill_(blind, -math.inf), out.masked_fill_(blind[..., None], 0)
            boxes.append(piece._replace(tensors=[x.double() for x in piece.tensors]))
        result.add(term)
    return boxes


def seeded(seed, dtype, width):
    random.seed(seed), torch.manual_seed(seed)
    return torch.empty(*SHAPE, width, dtype=dtype, device=DEVICE)


def assert_rounded_once(actual, exact):
    bound = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), exact, rtol=bound + 1e-5, atol=2e-5)


@pytest.mark.parametrize("seed", range(3))
def test_sums(seed):
    k, v = seeded(seed, torch.bfloat16, 24), seeded(seed, torch.bfloat16, 3)
    result, exact = Accumulator.gradients(k, v), [torch.zeros_like(x, dtype=torch.float64) for x in (k, v)]
    for box in random_terms(result):
        for part, term in zip(box.within(exact), box.tensors):
            part += term
    for actual, expected in zip(result.result(), exact, strict=True):
        assert actual.transpose(1, 2).is_contiguous()
        assert_rounded_once(actual, expected)


@pytest.mark.parametrize("seed", range(3))
def test_merges(seed):
    q = seeded(seed, torch.float16, 8)
    result = Accumulator.attention(q, 8)
    boxes = random_terms(result)
    outs = torch.zeros(len(boxes) + 1, *q.shape, dtype=torch.float64, device=DEVICE)
    lses = torch.full_like(outs[..., 0], -math.inf)
    for box, out, lse in zip(boxes, outs, lses):
        for part, term in zip(box.within([out, lse]), box.tensors):
            part.copy_(term)
    out, lse = result.result()
    assert_rounded_once(lse, lses.logsumexp(0))
    assert_rounded_once(out, (outs * lses.softmax(0).nan_to_num()[..., None]).sum(0))


def test_a_nan_survives_a_merge():
    q = seeded(0, torch.float32, 8)
    for order in (1, -1):
        result = Accumulator.attention(q, 8)
        for value in (math.nan, 1.0)[::order]:
            result.add(Piece([torch.full_like(q, value), torch.full_like(q[..., 0], value)]))
        assert all(x.isnan().all() for x in result.result())


def test_a_single_piece_is_not_copied():
    dq = seeded(0, torch.float32, 8).transpose(1, 2).contiguous().transpose(1, 2)
    assert Accumulator.starting_from(dq).result()[0] is dq


def test_checksums_see_order_and_signs_but_not_strides():
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int8):
        x = torch.arange(1, 25, device=DEVICE).view(4, 6).to(dtype)
        same, *different = checksum.checksums([x.T.contiguous().T, x, x.flip(0), x.flip(1), -x, x[:0]]).tolist()
        assert same == different[0] and len(set(different)) == 5


def test_checksums_see_the_order_of_chunks_and_are_the_same_on_any_device(monkeypatch):
    x = torch.randn(2, checksum.CHUNK, device=DEVICE)
    tensors = [x, x.flip(0), x[0, 1:9] > 0]
    found = checksum.checksums(tensors).tolist()
    monkeypatch.setattr(checksum, "is_fused", lambda x: False)
    assert found[0] != found[1] and found == checksum.checksums([x.cpu() for x in tensors]).tolist()
