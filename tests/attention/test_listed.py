"""Top-k sparse attention: the scores are made a tile at a time, and the choice stays a list."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check, cp, recording, results, slow

import cp_compile
from cp_compile.attention import listed
from cp_compile.attention import ops as attention_ops
from cp_compile.ir.spec import Spec
from cp_compile.passes.memory import selection

LENGTH, CHOSEN, WIDTH = 90, 7, 5


def choose(x, w, groups=1):
    """For each row, group of heads and query. The last query has no key, and early ones list some twice."""
    length = x.shape[1]
    with torch.no_grad():
        q, k = (x @ w).unflatten(2, (-1, WIDTH)), x @ w[:, :WIDTH].sin()
        scores = (q @ k.mT[:, None]).exp().unflatten(2, (groups, -1)).sum(3).transpose(1, 2)
        future = torch.arange(length) > torch.arange(length)[:, None]
        best, index = scores.masked_fill(future, -torch.inf).topk(CHOSEN)
    return torch.where(torch.arange(length)[:, None] == length - 1, length, index.masked_fill(best == -torch.inf, 0))


def mask_of(index, fill=False, written=True):
    length = index.shape[2]
    return torch.full([*index.shape[:3], length + 1], fill).scatter_(-1, index, written)[..., :length]


def heads(x, w, kv_heads=4):
    q, k, v = ((x @ weight).unflatten(2, (4, WIDTH)).transpose(1, 2) for weight in (w, w.cos(), w.flip(0)))
    return q, k[:, :kv_heads], v[:, :kv_heads, :, :3]


def written_out(q, k, v, bias):
    return (q @ k.mT / 2 + bias).softmax(-1) @ v


def boolean(x, w):
    return F.scaled_dot_product_attention(*heads(x, w), mask_of(choose(x, w)))


def by_group(x, w):
    mask = mask_of(choose(x, w, groups=2)).repeat_interleave(2, 1)
    return F.scaled_dot_product_attention(*heads(x, w, 2), mask, enable_gqa=True)


def soft(x, w):
    return written_out(*heads(x, w), torch.where(mask_of(choose(x, w)), 0.0, torch.finfo(torch.float32).min))


def also_padded(x, w):
    padding = torch.where(x[:, None, None, :, 0] > 0.5, torch.finfo(torch.float32).min, 0.0)
    return written_out(*heads(x, w), mask_of(choose(x, w).clamp_max(5), -torch.inf, 0.0) + padding)


def with_a_window(x, w):
    (q, k, v), back = heads(x, w, 1), torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    window = torch.where((back > 0) & (back < 9), 0.0, torch.finfo(torch.float32).min).expand(len(x), 1, -1, -1)
    bias = torch.cat([window, torch.where(mask_of(choose(x, w)), 0.0, -torch.inf)], -1)
    return written_out(q, torch.cat([k, k.sin()], 2), torch.cat([v, -v], 2), bias)


def inputs(rows=2, length=LENGTH):
    return torch.randn(rows, length, 6, requires_grad=True), (torch.randn(6, 4 * WIDTH) / 3).requires_grad_()


def _sparse(program, shapes=((2, LENGTH),)):
    compiled = cp(program)
    for shape in shapes:
        args = inputs(*shape)
        with (
            mock.patch.object(selection, "CPU_BYTES", 20_000),
            mock.patch.object(listed, "VISITING_BYTES", 12_000),
            recording() as record,
        ):
            assert_close(results(compiled, args), results(program, args))
        (call,) = [node for node in record.graphs[-1].nodes if node.target is attention_ops.attention]
        assert Spec.from_text(call.args[6]).listed and call.args[3][-1].meta["val"].shape[2] < shape[1]
        squares = [x for x in record.shapes() if shape[1] in x and max(x[: x.index(shape[1])], default=0) > 25]
        assert not squares, squares


@pytest.mark.parametrize("program", [boolean, with_a_window, *map(slow, [by_group, soft, also_padded])])
def test_attention_over_chosen_keys(pool, program):
    pool.run(3 if program is soft else 2, _sparse, program)


@pytest.mark.slow
@pytest.mark.parametrize("program", [boolean, with_a_window])
def test_changing_sizes(pool, program):
    pool.run(2, _sparse, program, [(1, 70), (3, 101)])


def _hidden_keys():
    """The scatter hides keys, so those that it lists are not all that count."""
    check(lambda x, w: F.scaled_dot_product_attention(*heads(x, w), ~mask_of(choose(x, w))), *inputs())


def test_a_list_of_keys_to_hide_stays_a_mask(pool):
    pool.run(2, _hidden_keys)


def _by_index():
    def program(x, w):
        x = F.conv1d(x.mT, w[:, :6, None]).mT
        q, k, v = (x @ weight for weight in (w, w.cos(), w.flip(0)))
        rows, index = torch.arange(len(x))[:, None, None], (q @ k.mT).detach().topk(12).indices
        weights = torch.einsum("bsd,bskd->bsk", q, k[rows, index]).softmax(-1)
        return torch.einsum("bsk,bskd->bsd", weights, v[rows, index])

    args = [x.double() for x in inputs(rows=3)]
    with recording() as record, cp_compile.measure() as measured:
        actual = results(cp(program), args)
    assert_close(actual, results(program, args), 1e-9)
    assert measured.sharded_share == 1, str(measured)
    whole = [shape for shape in record.shapes() if LENGTH in shape and (12 in shape or LENGTH // 2 in shape)]
    assert not whole, whole


def test_keys_that_the_program_looks_up_by_index(pool):
    pool.run(2, _by_index)
