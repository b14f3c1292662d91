"""Opens up the ops behind ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer``.

Dynamo keeps each as one node, with the attention inside it. ``masked_scatter`` is opened up here too,
while it is still plain that its mask picks whole tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.ir.sizes import same, same_shape
from cp_compile.passes.capture.site import Site, is_plain
from cp_compile.passes.nodes import arguments, aten, is_tensor, name_of, tensor_operands, value


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fused inference op. It hides every key whose mask entry is not zero."""
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, values), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), norms, linears = args[:6], args[6:9], args[9:13], args[13:17]
    masking = dict(zip(("mask", "mask_type"), args[17:]))

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, **masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[:2])), *linears[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(F.layer_norm, normalized_shape=x.shape[-1:], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


_BODIES: dict[str, Callable[..., Any]] = {
    "multi_head_attention_forward": F.multi_head_attention_forward,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


def _scatter_tokens(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = mask.expand(x.shape)[..., 0]
    rank = (chosen.flatten().cumsum(0) - 1).clamp_min(0).view(chosen.shape)
    return torch.where(chosen.unsqueeze(-1), source.flatten(0, -2)[rank], x)


def expand_masked_scatter(site: Site) -> bool:
    if name_of(site.node) != "masked_scatter":
        return False
    x, mask, source = arguments(site.node, aten.masked_scatter.default).values()
    if not is_plain(x, source) or min(value(each).ndim for each in (x, mask, source)) < 2:
        return False
    is_by_token = same(value(mask).shape[-1], 1) or same(value(mask).stride(-1), 0)
    if (
        not is_by_token
        or not same(value(x).shape[-1], value(source).shape[-1])
        or not same_shape(value(x).shape, value(site.node).shape)
    ):
        return False
    site.replace(site.node, site.build.inline(_scatter_tokens, x, mask, source, pre_dispatch=True))
    return True


def expand(site: Site) -> bool:
    node, body = site.node, _BODIES.get(name_of(site.node))
    floats = [x for x in tensor_operands(node) if value(x).is_floating_point()] if body else []
    if not body or not is_plain(*floats):
        return False
    result = value(node) if is_tensor(node) else value(node)[0]
    # Dynamo does not record autocast on a node, but the types of its operands and result betray it.
    is_cast = any(value(x).dtype != result.dtype for x in floats if value(x).ndim == 2 and x.op == "placeholder")
    with torch.autocast(result.device.type, result.dtype if is_cast else None, enabled=is_cast, cache_enabled=False):
        results = site.build.inline(
            lambda args, kwargs: body(*args, **kwargs), node.args, node.kwargs, pre_dispatch=True
        )
    if is_tensor(node):
        site.replace(node, results)
    else:
        site.replace_each([x for x in results if x is not None])
    return True
