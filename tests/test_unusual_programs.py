"""Programs that look like plain attention to a careless matcher, and are not."""

import pytest
import torch
import torch.distributed as dist
from oracle import check, cp, qkv
from ranks import group
from torch.nn.functional import scaled_dot_product_attention as sdpa

from cp_compile import full, shard

LENGTH = 24


@torch.library.custom_op("tests::softmax", mutates_args=())
def softmax_plus_one(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.exp() / (1 + x.exp().sum(dim, keepdim=True))


softmax_plus_one.register_fake(lambda x, dim: torch.empty_like(x))


def distance():
    return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def one_weight_read_twice(q, k, v, w):
    return (w[0].to(q.dtype) * torch.tanh(q @ k.mT / w[0].to(q.dtype)) * w / w.detach()).softmax(-1) @ v


def straight_through_mask(q, k, v, w):
    soft = w[:, None] * w
    return sdpa(q, k, v, soft + ((soft > 0).float() - soft).detach())


def weights_without_gradient(q, k, v, w):
    with torch.no_grad():
        weights = (q @ k.mT * w).softmax(-1)
    return weights @ v + w.sum()


def clamped_at_the_bound(q, k, v, w):
    return sdpa(q, k, v, (w - w.detach())[distance().abs()].clamp(min=0))


def strides_of_a_chunk(q, k, v, w):
    return sdpa(q, k, v).contiguous().chunk(2, -1)[1].as_strided((2, LENGTH, 2), (LENGTH * 8, 8, 1)) * 1


def keywords(q, k, v, w):
    keys = torch.transpose(input=k[0], dim0=1, dim1=2)
    return torch.softmax(input=torch.baddbmm(input=w, batch1=q[0], batch2=keys), dim=-1) @ v[0]


def grouped_heads_with_no_batch(q, k, v, w):
    return sdpa(q[0], k[0, :2], v[0, :2], w[:4, None, None] * distance() / 20, enable_gqa=True)


def dense_bias_over_an_empty_shard(q, k, v, w):
    q = sdpa(q, k, v)[:, :, 8:16]
    return sdpa(q, k, v, q @ k.mT.sin())


def mapped(q, k, v, w):
    return torch.vmap(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)(q, k, v)


def masked_through_data(q, k, v, w):
    scores = q @ k.mT
    scores.data.masked_fill_(distance() < 0, -torch.inf)
    weights = scores.softmax(-1)
    weights.data.mul_(distance() < 9)
    return weights @ v


def forward_mode(q, k, v, w):
    return torch.func.jvp(lambda q: q + (q @ k.mT).softmax(-1) @ v, (q,), (v,))


def bytes_that_wrap(q, k, v, w):
    small = torch.arange(LENGTH).byte()
    return sdpa(q, k, v, small[:, None] - small < 4)


def bits_of_a_float(q, k, v, w):
    return sdpa(q, k, v, (w[:, None] - w).view(torch.int32) & 1 == 0)


def another_softmax(q, k, v, w):
    return softmax_plus_one(q @ k.mT, -1) @ v


TRAINED = [one_weight_read_twice, straight_through_mask, weights_without_gradient, clamped_at_the_bound]
TRAINED += [strides_of_a_chunk, keywords, grouped_heads_with_no_batch, dense_bias_over_an_empty_shard, mapped]
INFERRED = [masked_through_data, forward_mode, bytes_that_wrap, bits_of_a_float, another_softmax]


def _matches(program):
    inputs = (x.detach().requires_grad_(program in TRAINED) for x in (*qkv(LENGTH), torch.randn(LENGTH)))
    check(program, *inputs, strict=False, sharded=False)


@pytest.mark.parametrize("program", TRAINED + INFERRED)
def test_matches(pool, program):
    pool.run(2, _matches, program)


def _unusual_writes():
    x = torch.randn(1, LENGTH, 4)
    squeezed, summed, doubled = (shard(x, 1) for _ in range(3))
    assert full(squeezed.squeeze_(0)).equal(x[0]) and squeezed.shape == x[0].shape
    dist.all_reduce(summed, group=group())
    cp(lambda x: x.data.mul_(2).sum())(doubled)
    for each in (summed, doubled):
        assert full(cp(lambda x: x + 0)(each)).equal(2 * x)


def test_unusual_writes_to_a_sharded_tensor(pool):
    pool.run(2, _unusual_writes)


def _compiled_at_different_lengths():
    def program(x, w):
        hidden = x @ w
        return sdpa(*[hidden[:, :, 20:]] * 3), hidden.mean()

    compiled = cp(program, dynamic=True)
    for length in (36, 41):
        x, w = torch.randn(1, 2, length, 4), torch.randn(4, 4)
        torch.testing.assert_close(compiled(x, w), program(x, w))
        if group().rank() == 1:
            torch.compiler.reset()


def test_one_rank_recompiles_at_another_length(pool):
    pool.run(2, _compiled_at_different_lengths, timeout=100)
