"""The other spellings of attention."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import causal_lm
from oracle import check, qkv
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

LENGTH = 150


def causal(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).tril()


def plain(q, k, v, weight):
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    return F.softmax(scores.masked_fill(causal(q) == 0, float("-inf")), dim=-1) @ v


def in_place(q, k, v, weight):
    scores = torch.matmul(q, k.mT)
    scores /= 3
    scores += weight[:, None, None] * torch.arange(q.shape[2])
    scores.masked_fill_(~causal(q), -1e9)
    return torch.matmul(F.dropout(scores.softmax(-1), 0.5, training=False), v)


def einsum_tokens_first(q, k, v, weight):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("b i h d, b j h d -> b h i j", q * 0.3, k)
    scores = scores - scores.amax(dim=-1, keepdim=True).detach()
    return torch.einsum("b j h d, b h i j -> b i h d", v, torch.softmax(scores, 3))


def einsum_grouped(q, k, v, weight):
    scores = torch.einsum("bgnqd,bgkd->bgnqk", q.unflatten(1, (2, 2)), k[:, :2])
    weights = (scores * weight.view(2, 2, 1, 1)).softmax(-1)
    return torch.einsum("...nqk,...kd->...nqd", weights, v[:, :2])


def soft_capped(q, k, v, weight):
    scores = torch.where(causal(q), torch.tanh(q @ k.mT / 2) * 2, torch.tensor(torch.finfo(q.dtype).min))
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def folded_heads(q, k, v, weight):
    batch, heads, length, _ = q.shape
    bias = (weight[:, None, None] * torch.arange(length)).repeat(batch, 1, 1)
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.1, alpha=0.3)
    scores = scores.view(batch, heads, length, length).masked_fill(~causal(q), -torch.inf)
    return torch.bmm(scores.view(-1, length, length).softmax(-1), v.flatten(0, 1))


def sinks(q, k, v, weight):
    scores = (q @ k.mT).masked_fill(~causal(q), torch.finfo(q.dtype).min)
    logits = torch.cat([scores, weight.reshape(1, -1, 1, 1).expand(*q.shape[:3], 1)], dim=-1)
    logits = logits - logits.max(dim=-1, keepdim=True).values
    return F.softmax(logits, dim=-1)[..., :-1] @ v


def checkpointed(q, k, v, weight):
    return checkpoint(plain, q, k, v, weight, use_reentrant=False)


def _spelling(program, dynamic):
    record = check(program, *qkv(LENGTH), (0.1 * torch.randn(4)).requires_grad_(), dynamic=dynamic)
    record.assert_no_square(LENGTH)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "program", [plain, in_place, einsum_tokens_first, einsum_grouped, soft_capped, folded_heads, sinks, checkpointed]
)
def test_hand_written(pool, program, dynamic):
    pool.run(2, _spelling, program, dynamic)


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.mean(1)


def writes_through_a_view(q, k, v):
    scores = q @ k.mT
    scores[:, 0] *= 2
    return scores.softmax(-1) @ v


def _by_rows(program):
    shapes = check(program, *qkv(LENGTH), sharded=False).shapes()
    assert (2, 4, LENGTH // 3, LENGTH) in shapes
    assert not [shape for shape in shapes if shape[-2:] == (LENGTH, LENGTH)]


@pytest.mark.parametrize("program", [returns_weights, writes_through_a_view])
def test_attention_that_cannot_be_fused_is_sharded_by_rows(pool, program):
    pool.run(3, _by_rows, program)


def _gpt_oss():
    config = {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 40, "attn_implementation": "eager"}
    model = causal_lm("GptOss", **config).model
    for layer in model.layers:
        layer.mlp.forward = lambda x: (x.sin(), None)
    padding = (torch.arange(LENGTH) >= torch.tensor([[0], [50]])).long()
    x = torch.randn(2, LENGTH, 16, requires_grad=True)
    check(model, kwargs={"inputs_embeds": x, "attention_mask": padding, "use_cache": False}).assert_no_square(LENGTH)


def test_gpt_oss_attention(pool):
    pool.run(2, _gpt_oss)


def _flex(kind):
    length = 300
    documents = (torch.arange(length) >= torch.tensor([[100], [170]])).long()

    def mask_mod(b, h, q, kv):
        return (kv <= q) & (documents[b, q] == documents[b][kv])

    def score_mod_of(slopes, table):
        return lambda score, b, h, q, kv: score + slopes[h] * (kv - q) + table[(q - kv).abs() % 7].tanh()

    visible = flex.create_mask(mask_mod, 2, 1, length, length, "cpu")
    blocks = flex.create_block_mask(mask_mod, 2, None, length, length, "cpu")
    if kind == "hand-made blocks":
        columns = torch.tensor([[[[0, 2], [1, 0], [0, 2]]]], dtype=torch.int32)
        columns = torch.cat([columns, columns[..., :1] * 0], -1)
        blocks = flex.BlockMask.from_kv_blocks(
            torch.tensor([[[2, 1, 2]]], dtype=torch.int32), columns, seq_lengths=(length, length)
        )
        block = torch.arange(length) // 128
        visible = (block[:, None] - block) % 2 == 0

    def program(q, k, v, slopes, table):
        mask = flex.create_block_mask(mask_mod, 2, None, length, length, "cpu") if kind == "built inside" else blocks
        out, aux = flex.flex_attention(
            q, k, v, score_mod_of(slopes, table), mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
        )
        return out, aux.lse

    def reference(q, k, v, slopes, table):
        k, v, index = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), torch.arange(length)
        scores = score_mod_of(slopes, table)(
            q @ k.mT / 8**0.5, None, torch.arange(4)[:, None, None], index[:, None], index
        )
        scores = scores.masked_fill(~visible, -torch.inf)
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    weights = (0.02 * torch.rand(4)).requires_grad_(), torch.randn(7, requires_grad=True)
    with mock.patch.object(flex, "_validate_device", lambda *_: None):  # torch refuses to train it on a CPU
        check(program, *qkv(length, kv_heads=2), *weights, reference=reference).assert_no_square(length)


@pytest.mark.parametrize("kind", ["block mask", "built inside", "hand-made blocks"])
def test_flex_attention_with_alibi_captured_tensors_and_lse(pool, kind):
    pool.run(2, _flex, kind)


def _flex_inference():
    def program(q, k, v):
        return flex.flex_attention(q, k, v, lambda score, b, h, q, kv: score + (kv - q) * torch.exp2(-(h + 1.0)) / 16)

    check(program, *(x.detach() for x in qkv(LENGTH)))


def test_flex_attention_against_its_own_eager_form(pool):
    pool.run(3, _flex_inference)


def _varlen(window, kv_borders):
    borders = torch.tensor([0, 40, 47, LENGTH], dtype=torch.int32)
    kv_borders = borders if kv_borders is None else torch.tensor(kv_borders, dtype=torch.int32)

    def program(q, k, v):
        return varlen.varlen_attn(q, k, v, borders, kv_borders, LENGTH, LENGTH, window_size=window)

    def reference(q, k, v):
        outs = []
        for q_part, k_part, v_part in zip(
            *(x.split(cuts.diff().tolist()) for x, cuts in ((q, borders), (k, kv_borders), (v, kv_borders)))
        ):
            ahead = torch.arange(-len(k_part), 0) - torch.arange(-len(q_part), 0)[:, None]
            left, right = (LENGTH if width < 0 else width for width in window)
            heads_first = (x.transpose(0, 1) for x in (q_part, k_part, v_part))
            outs.append(
                F.scaled_dot_product_attention(*heads_first, (-left <= ahead) & (ahead <= right)).transpose(0, 1)
            )
        return torch.cat(outs)

    tensors = [torch.randn(int(cuts[-1]), 4, 8, requires_grad=True) for cuts in (borders, kv_borders, kv_borders)]
    check(program, *tensors, reference=reference).assert_no_square(LENGTH)


@pytest.mark.parametrize(("window", "kv_borders"), [((-1, -1), None), ((-1, 0), None), ((9, 2), [0, 50, 60, 170])])
def test_varlen_attn(pool, window, kv_borders):
    pool.run(2, _varlen, window, kv_borders)


class Wrapped(nn.Module):
    def __init__(self, kind, batch_first):
        super().__init__()
        self.kind, sizes = kind, {"dim_feedforward": 24, "dropout": 0.0, "batch_first": batch_first}
        self.inner = {
            "attention": lambda: nn.MultiheadAttention(16, 2, batch_first=batch_first),
            "encoder": lambda: nn.TransformerEncoderLayer(16, 2, **sizes),
            "decoder": lambda: nn.TransformerDecoderLayer(16, 2, norm_first=True, **sizes),
        }[kind]()

    def forward(self, x, padding):
        mask = ~causal(padding[0, :, None])
        if self.kind == "attention":
            return self.inner(x, x, x, key_padding_mask=padding)[0]
        if self.kind == "encoder":
            return self.inner(x, mask, padding)
        return self.inner(x, x.cos(), mask, memory_key_padding_mask=padding, tgt_is_causal=True)


def _module(kind, batch_first, training):
    x = torch.randn((3, LENGTH, 16) if batch_first else (LENGTH, 3, 16), requires_grad=training)
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [90], [20]])
    with torch.set_grad_enabled(training):
        check(Wrapped(kind, batch_first).train(training), x, padding).assert_no_square(LENGTH)


@pytest.mark.parametrize(("batch_first", "training"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("kind", ["attention", "encoder", "decoder"])
def test_torch_nn_layers(pool, kind, batch_first, training):
    pool.run(2, _module, kind, batch_first, training)
