"""Modules with the names and signatures of kernels that need a GPU, computed the slow and plain way.

Their functions hide from Dynamo, so a test that compiles one graph shows that a stand-in took their place.
"""

import functools
import itertools
import math
import sys
import types

import torch
import torch.nn.functional as F


def _attention(q, k, v, scale, causal, window, cap, slopes=None, sinks=None):
    """One document, with the tokens ahead of the heads."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = cap * (scores / cap).tanh() if cap else scores
    back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    scores = scores if slopes is None else scores - slopes[:, None, None] * back.abs()
    left, right = (math.inf if x in (None, -1) else x for x in window)
    weights = scores.exp() * ((back <= left) & (-back <= (0 if causal else right)))
    total = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    return torch.einsum("hqk,khd->qhd", weights / total.clamp_min(1e-30)[..., None], v), total.log()


def _dense(q, k, v, *options):
    return map(torch.stack, zip(*(_attention(*row, *options) for row in zip(q, k, v))))


def _varlen(q, k, v, q_borders, k_borders, *options):
    rows, columns = ([slice(*pair) for pair in itertools.pairwise(x.tolist())] for x in (q_borders, k_borders))
    outs, lses = zip(*(_attention(q[i], k[j], v[j], *options) for i, j in zip(rows, columns)))
    return torch.cat(outs), torch.cat(lses, 1)


class FlashAttention2:
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        return next(_dense(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes))

    def flash_attn_qkvpacked_func(
        qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
        deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        return next(_dense(*qkv.unbind(2), softmax_scale, causal, window_size, softcap, alibi_slopes))

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        options = softmax_scale, causal, window_size, softcap, alibi_slopes
        return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, *options)[0]


class FlashAttention3:
    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        q = q if q_descale is None else q * q_descale
        out, lse = _dense(q, k, v, softmax_scale, causal, window_size, softcap)
        return (out, lse) if return_attn_probs else out


class FlashAttention4:
    def flash_attn_func(
        q, k, v, qv=None, softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
        num_splits=1, pack_gqa=None, deterministic=False, score_mod=None, mask_mod=None, return_lse=False,
    ):  # fmt: skip
        out, lse = _dense(q, k, v, softmax_scale, causal, window_size, softcap, None, learnable_sink)
        return out, lse if return_lse else None

    def flash_attn_varlen_func(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, seqused_q=None,
        seqused_k=None, page_table=None, softmax_scale=None, causal=False, window_size=(None, None),
        learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, return_lse=False,
    ):  # fmt: skip
        options = softmax_scale, causal, window_size, softcap, None, learnable_sink
        out, lse = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, *options)
        return out, lse if return_lse else None


class CausalConv1d:
    def causal_conv1d_fn(
        x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None,
        activation=None,
    ):  # fmt: skip
        out = 0 if bias is None else bias[:, None]
        for back, tap in enumerate(weight.flip(1).T):
            earlier = F.pad(x, (back, -back))
            earlier = earlier if seq_idx is None else earlier * (F.pad(seq_idx, (back, -back)) == seq_idx)[:, None]
            out = out + tap[:, None] * earlier
        return F.silu(out) if activation else out


def token_by_token(q, k, v, g, beta, state):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outs = []
    for query, key, value, gate, rate in zip(*(x.unbind(1) for x in (q, k, v, g, g if beta is None else beta))):
        state = state * gate.exp().view(*state.shape[:2], -1, 1)
        value = value if beta is None else rate[..., None] * (value - torch.einsum("bhk,bhkv->bhv", key, state))
        state = state + key[..., None] * value[..., None, :]
        outs.append(torch.einsum("bhk,bhkv->bhv", query, state))
    return torch.stack(outs, 1) if outs else v, state


class Fla:
    def chunk_gated_delta_rule(
        q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
        cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, **kwargs,
    ):  # fmt: skip
        if use_qk_l2norm_in_kernel:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, borders = q * (scale or q.shape[-1] ** -0.5), [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        if initial_state is None:
            initial_state = v.new_zeros(len(v) * (len(borders) - 1), v.shape[2], k.shape[3], v.shape[3])
        documents = zip(itertools.pairwise(borders), initial_state.split(len(v)))
        outs, states = zip(*(token_by_token(*(x[:, a:b] for x in (q, k, v, g, beta)), s) for (a, b), s in documents))
        return torch.cat(outs, 1), torch.cat(states) if output_final_state else None


class MambaSsm:
    def mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
        dt_softplus=False, dt_limit=(0.0, math.inf), return_final_states=False, return_varlen_states=False,
    ):  # fmt: skip
        dt = F.softplus(dt + dt_bias).clamp(*dt_limit)
        g = (dt * A).masked_fill(F.pad(seq_idx.diff() != 0, (1, 0))[..., None], -math.inf)
        out, state = token_by_token(C, B, x * dt[..., None], g, None, initial_states.mT)
        return (out + x * D[:, None]) * F.silu(z), state.mT


_MODULES = {
    FlashAttention2: "flash_attn.flash_attn_interface",
    FlashAttention3: "flash_attn_interface",
    FlashAttention4: "flash_attn.cute.interface",
    CausalConv1d: "causal_conv1d.causal_conv1d_interface",
    Fla: "fla.ops.by_token",
    MambaSsm: "mamba_ssm.ops.triton.ssd_combined",
}


@functools.cache
def load(kind):
    module = sys.modules[_MODULES[kind]] = types.ModuleType(_MODULES[kind])
    for name, function in vars(kind).items():
        if not name.startswith("_"):
            function.__module__ = module.__name__
            setattr(module, name, torch.compiler.disable(function))
    return module
