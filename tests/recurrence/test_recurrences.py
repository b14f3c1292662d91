"""Linear recurrences pass their state between the ranks. The oracle goes token by token."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, cp, recording, results, slow
from other_kernels import Fla, MambaSsm, load
from ranks import group
from torch._dynamo.utils import counters

import cp_compile
from cp_compile.recurrence import engine

KEYS, VALUES = 6, 5


def random_tensors(*shapes):
    return [None if shape is None else torch.randn(shape).double().requires_grad_() for shape in shapes]


def assert_sharded(compiled, program, args):
    """Returns the bytes that this rank sent."""
    with recording() as record, cp_compile.measure() as measured:
        actual = results(compiled, args)
    assert_close(actual, results(program, args), 1e-9)
    assert measured.flops.sharded > 0 and measured.sharded_share == 1, str(measured)
    return record.bytes_sent


def _random_delta_rule(seed):
    """The gates are weak, so that a state outlasts a run."""
    kernel, draw = load(Fla).chunk_gated_delta_rule, random.Random(seed)

    def delta_rule(q, k, v, g, beta, initial, borders, wants_final):
        return kernel(q, k, v, -F.softplus(g) / 16, beta.sigmoid(), None, initial, wants_final, True, borders)

    length, is_packed, has_initial, wants_final = draw.randint(20, 420), seed & 1, seed & 2, draw.random() < 0.6
    starts = sorted(draw.choice([draw.randrange(length), length // 4]) for _ in range(draw.randint(1, 4)))
    borders = torch.tensor([0, *starts, length], dtype=torch.int32) if is_packed else None
    rows, heads = 1 if is_packed else 2, draw.choice([2, 4])
    tokens, states = (rows, length, heads), (len(starts) + 1 if is_packed else rows, heads, KEYS, VALUES)
    gate = (*tokens, KEYS) if seed & 4 else tokens
    keys = rows, length, 2, KEYS
    args = random_tensors(keys, keys, (*tokens, VALUES), gate, tokens, states if has_initial else None)
    with mock.patch.object(engine, "BLOCK", draw.choice([64, 128])):
        assert_sharded(cp(delta_rule), delta_rule, [*args, borders, wants_final])


@pytest.mark.parametrize("seed", [x if x in (0, 7) else slow(x) for x in range(8)])
def test_gated_deltanet_and_kda_with_documents_and_states(pool, seed):
    pool.run([2, 3, 4][seed % 3], _random_delta_rule, seed)


def _mamba2():
    scan, tokens = load(MambaSsm).mamba_chunk_scan_combined, (2, 300, 4)
    document = torch.stack([torch.arange(300) // 130, torch.arange(300).clamp_min(290) - 290]).int()

    def program(x, dt, A, B, C, D, z, bias, initial):
        options = {"dt_softplus": True, "dt_limit": (0.1, 2.0), "return_final_states": True}
        return scan(x, dt, -A.exp() / 64, B, C, 256, D, z, bias, initial, document, **options)

    x, keys = (*tokens, VALUES), (2, 300, 2, KEYS)
    with mock.patch.object(engine, "BLOCK", 64):
        assert_sharded(cp(program), program, random_tensors(x, tokens, 4, keys, keys, 4, x, 4, (2, 4, VALUES, KEYS)))


def test_mamba2_with_documents_and_states(pool):
    pool.run(2, _mamba2)


def _traffic_and_compiles():
    kernel, sent = load(Fla).chunk_gated_delta_rule, []

    def program(x, w):
        y = x @ w
        return kernel(y, y.sin(), y, -y[..., 0].sigmoid(), y[..., 1].sigmoid(), use_qk_l2norm_in_kernel=True)[0].sum()

    compiled, (w,) = cp(program), random_tensors((KEYS, KEYS))
    for length in (40, 70, 131, 264):
        counters.clear()
        sent.append(assert_sharded(compiled, program, [torch.randn(2, length, 3, KEYS).double(), w]))
    assert not counters["stats"]["unique_graphs"] and sent[-1] <= sent[-2]
    explained = cp_compile.explain(program, torch.randn(2, 4000, 3, KEYS).double(), w, world_size=group().size())
    assert 0.8 * sent[-1] <= explained.other_bytes <= sent[-1]


@pytest.mark.slow
def test_neither_traffic_nor_compiles_grow_with_the_length(pool):
    pool.run(2, _traffic_and_compiles)
