"""Programs that look like plain attention to a careless matcher, and are not."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import assert_close, attend, check, cp, qkv, recording
from ranks import group
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import cp_compile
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


@torch.library.custom_op("cp_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, size: list[int]) -> torch.Tensor:
    return x * sum(size)


scaled.register_fake(lambda x, size: torch.empty_like(x))


def _size_argument():
    cp_compile.register_rule("cp_tests::scaled", "... _ -> ... _")
    check(lambda x: scaled(attend(x), [1, 2]), torch.randn(1, 2, 16, 8))


def test_a_custom_ops_size_argument_is_its_own(pool):
    pool.run(2, _size_argument)


def _nan(length):
    """Five keys to a rank are fewer than any processor's vector has lanes."""
    causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    for program in (causal, lambda q, k, v: (q @ k.mT).softmax(-1) @ v):
        for spoilt, token in ((0, 5), (1, 0)):
            inputs = [torch.randn(1, 2, length, 8) for _ in range(3)]
            inputs[spoilt][0, 0, token, 0] = torch.nan
            with sdpa_kernel(SDPBackend.MATH):
                expected = program(*inputs)
            assert expected.isnan().any()
            torch.testing.assert_close(cp(program)(*inputs), expected, equal_nan=True)


@pytest.mark.parametrize("length", [10, 300])
def test_a_nan_reaches_the_result(pool, length):
    pool.run(2, _nan, length)


def _soft_masked_by_rows(both):
    keep = torch.arange(16) >= 6

    def program(x):
        if both:
            return F.scaled_dot_product_attention(x, x, x, ~keep[:, None] * -1e9 + ~keep * -1e9)
        return (x @ x.mT + ~keep[:, None] * torch.finfo(x.dtype).min).softmax(-1) @ x

    check(program, torch.randn(1, 2, 16, 8) / 2)


@pytest.mark.parametrize("both", [False, True])
def test_rows_that_a_bias_sinks_attend_evenly(pool, both):
    pool.run(2, _soft_masked_by_rows, both)


def _rebuilt_block_mask():
    def program(x):
        made = create_block_mask(lambda b, h, q, kv: q // 128 >= kv // 128, None, None, 512, 512, "cpu")
        return flex_attention(
            x, x, x, block_mask=BlockMask.from_kv_blocks(made.full_kv_num_blocks, made.full_kv_indices)
        )

    block = torch.arange(512) // 128
    reference = lambda x: F.scaled_dot_product_attention(x, x, x, block[:, None] >= block)  # noqa: E731
    check(program, torch.randn(1, 2, 512, 16), reference=reference, strict=False)


def test_a_block_mask_rebuilt_from_anothers_lists(pool):
    pool.run(2, _rebuilt_block_mask)


def _short_checkpoint():
    def program(x, w):
        h = F.interpolate(attend(torch.cat([x[:, 3:-3], x], 1)).mT, scale_factor=0.5).mT
        return checkpoint(lambda t: (t @ w).sin(), h, use_reentrant=False)

    check(program, torch.randn(2, 8, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True), strict=False)


def test_a_checkpoint_after_a_short_resampling(pool):
    pool.run(2, _short_checkpoint)


def _sparse_gradient():
    table, ids = torch.nn.Embedding(20, 8, sparse=True), torch.arange(16)[None, None]

    def program(ids):
        return attend(table(ids)).square().mean()

    with recording() as record:
        found, expected = (torch.autograd.grad(f(ids), table.weight)[0] for f in (cp(program, strict=False), program))
    torch.testing.assert_close(found.to_dense(), expected.to_dense())
    assert found.is_sparse and record.attention[0].call.group.size == 2


def test_a_sparse_embedding(pool):
    pool.run(2, _sparse_gradient)


def _batched_gradients():
    x, w = torch.randn(1, 2, 16, 8), torch.randn(8, 8, requires_grad=True)

    def program(w):
        h = attend(x @ w)
        return h.sum((0, 1, 2)), h

    def gradient(program):
        return {"gradient": torch.autograd.grad(program(w), w, upstream, is_grads_batched=True)[0]}

    upstream = torch.randn(3, 8), torch.randn(3, *x.shape)
    with recording() as record:
        assert_close(gradient(cp(program, compiler="eager")), gradient(program))
    assert record.attention[0].call.group.size == 2
    with pytest.raises(NotImplementedError, match="Loop over the batch"):
        gradient(cp(program, compiler="inductor"))


def test_batched_gradients_run_op_by_op_and_are_refused_under_inductor(pool):
    pool.run(2, _batched_gradients)


def _compiled_autograd():
    w = torch.randn(8, 8, requires_grad=True)
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(Exception, match="compiled_autograd = False"),
    ):
        cp(lambda x: attend(x @ w).square().mean().backward(), fullgraph=False)(torch.randn(1, 2, 16, 8))


def test_compiled_autograd_is_refused(pool):
    pool.run(2, _compiled_autograd)
