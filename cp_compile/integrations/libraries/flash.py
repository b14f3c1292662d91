"""Stand-ins for FlashAttention 2, 3 and 4, and for transformers' way of calling them."""

import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_compile.integrations.libraries.substitution import Function, matching, signature_of
from cp_compile.passes.capture.flash import flash_attention

#: Parameters of FlashAttention's functions.
_UNDERSTOOD = (
    *("q", "k", "v", "kv", "qkv", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "return_lse", "return_attn_probs"),
    *("causal", "window_size", "softmax_scale", "softcap", "dropout_p", "alibi_slopes", "learnable_sink", "s_aux"),
)
_IGNORED = ("deterministic", "num_splits", "pack_gqa", "sm_margin", "max_seqlen", "max_seqlen_q", "max_seqlen_k")
#: Parameters of transformers' function: those that it translates to FlashAttention's, and those of a packed batch.
_TRANSLATED = (
    *("query_length", "is_causal", "dropout", "softmax_scale", "sliding_window", "use_top_left_mask", "softcap"),
    *("deterministic", "s_aux"),
)
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _Tokens(NamedTuple):
    """Of the queries or the keys. Each is a vector, or has one for each row."""

    #: Counted such that the last query of a document is level with its last key.
    position: Tensor
    #: A query sees only keys with its number.
    document: Tensor | None = None


def _attend(q: Tensor, k: Tensor, v: Tensor, queries: _Tokens, keys: _Tokens, options: dict[str, Any]) -> Any:
    """Out and lse, with the tokens ahead of the heads in q, k, v and out. `options` have FlashAttention's names."""
    row, column = queries.position[..., None, :, None], keys.position[..., None, None, :]
    left, right = options.get("window_size") or (None, None)
    right = 0 if options.get("causal") else right
    conditions = []
    if queries.document is not None and keys.document is not None:
        conditions.append(queries.document[..., None, :, None] == keys.document[..., None, None, :])
    if left is not None and left >= 0:
        conditions.append(row <= column + left)
    if right is not None and right >= 0:
        conditions.append(column <= row + right)
    visible = None
    for condition in conditions:
        visible = condition if visible is None else visible & condition
    slopes, scale = options.get("alibi_slopes"), options.get("softmax_scale")
    sinks = options.get("learnable_sink", options.get("s_aux"))
    bias = None if slopes is None else -slopes.detach()[..., None, None] * (row - column).abs()
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    numbers = scale, options.get("softcap") or 0.0, options.get("dropout_p", 0.0)
    out, lse = flash_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible, bias, *numbers)
    if sinks is not None:  # a sink takes its share of the weight, and has no value
        out = (out * (lse - sinks[:, None]).sigmoid()[..., None]).to(out.dtype)
        lse = torch.logaddexp(lse, sinks[:, None].to(lse.dtype))
    return out.transpose(1, 2).contiguous(), lse


def _dense(q: Tensor, k: Tensor) -> tuple[_Tokens, _Tokens]:
    queries, keys = torch.arange(q.shape[1], device=q.device), torch.arange(k.shape[1], device=q.device)
    return _Tokens(queries + (k.shape[1] - q.shape[1])), _Tokens(keys)


def _packed(q: Tensor, k: Tensor, q_borders: Tensor, k_borders: Tensor) -> tuple[_Tokens, _Tokens]:
    """Documents lie end to end in one row."""
    sides = []
    for x, borders in ((q, q_borders), (k, k_borders)):
        position = torch.arange(x.shape[1], device=x.device)
        document = torch.searchsorted(borders.long(), position, right=True)
        if q_borders is not k_borders:
            position = position - borders[document.clamp_max(borders.shape[0] - 1)]
        sides.append(_Tokens(position, document))
    return sides[0], sides[1]


def _flash_attn(given: dict[str, Any], lse_is: str) -> Any:
    """Any of the functions. It returns its lse "always", "if asked", "or None", or only "with probabilities"."""
    if "qkv" in given:
        q, k, v = given["qkv"].unbind(-3)
    else:
        q, (k, v) = given["q"], given["kv"].unbind(-3) if "kv" in given else (given["k"], given["v"])
    q_borders, k_borders = (given.get(name, given.get("cu_seqlens")) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    wants_lse, slopes = given.get("return_lse") or given.get("return_attn_probs"), given.get("alibi_slopes")
    if q.element_size() == 1 or (wants_lse and lse_is == "with probabilities"):
        return NotImplemented
    if q_borders is None and k_borders is None:
        out, lse = _attend(q, k, v, *_dense(q, k), given)
    elif q_borders is None or k_borders is None or (slopes is not None and slopes.ndim > 1):
        return NotImplemented
    else:
        q, k, v = q[None], k[None], v[None]
        out, lse = (x[0] for x in _attend(q, k, v, *_packed(q, k, q_borders, k_borders), given))
    if wants_lse or lse_is == "always":
        return out, lse
    return (out, None) if lse_is == "or None" else out


def of_flash_attn(module: ModuleType) -> Iterator[tuple[Any, Function]]:
    for name, function in vars(module).items():
        if re.fullmatch("flash_attn_(varlen_)?(qkvpacked_|kvpacked_)?func", name):
            yield function, matching(function, _returning(_lse_convention(function)), _UNDERSTOOD, _IGNORED)


def _lse_convention(function: Function) -> str:
    parameters = signature_of(function).parameters
    if "return_lse" in parameters:  # version 4
        return "or None"
    if "dropout_p" in parameters:  # version 2
        return "with probabilities"
    return "if asked" if "return_attn_probs" in parameters else "always"


def _returning(lse_is: str) -> Function:
    return lambda **given: _flash_attn(given, lse_is)


def _padded(q: Tensor, k: Tensor, is_token: Tensor, is_causal: bool, has_window: bool) -> tuple[_Tokens, _Tokens]:
    """As if the padding were taken out. A query that is padding sees nothing."""
    length, is_self = q.shape[1], q.shape[1] == k.shape[1]
    is_query = is_token[:, -length:] if is_self or (is_causal and length > 1) else is_token.new_ones(1, length)
    positions = [side.position for side in _dense(q, k)]
    if has_window or not is_self:
        positions = [x.cumsum(1) - x.sum(1, keepdim=True) for x in (is_query, is_token)]
    return _Tokens(positions[0], torch.where(is_query, 1, -1)), _Tokens(positions[1], is_token.long())


def _from_transformers(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, /, **given: Any) -> Tensor:
    """The original breaks the graph in each layer, to take out padding and to look for packed documents."""
    from transformers import modeling_flash_attention_utils as utils

    _, translators = utils.lazy_import_flash_attention(given.get("attn_implementation"))
    translate = translators[0] if isinstance(translators, tuple) else translators
    options = translate(key_length=k.shape[1], **{name: x for name, x in given.items() if name in _TRANSLATED})
    if given.get("target_dtype") and q.dtype == torch.float32:
        q, k, v = (x.to(given["target_dtype"]) for x in (q, k, v))
    batch, positions = q.shape[0], given.get("position_ids")
    if mask is not None:
        k, v = k[:, : mask.shape[1]], v[:, : mask.shape[1]]
        sides = _padded(q, k, mask.bool(), given["is_causal"], "window_size" in options)
    elif all(given.get(name) is not None for name in _PACKING):
        q, k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
        sides = _packed(q, k, given["cu_seq_lens_q"], given["cu_seq_lens_k"])
    elif positions is not None and batch == 1 and positions.numel() == q.shape[1] == k.shape[1]:
        document = (positions == positions.min()).flatten().cumsum(0)
        sides = (_dense(q, k)[1]._replace(document=document),) * 2
    else:
        sides = _dense(q, k)
    out, _ = _attend(q, k, v, *sides, options)
    return out.view(batch, -1, *out.shape[2:])


def of_transformers(module: ModuleType) -> Iterator[tuple[Any, Function]]:
    function = module._flash_attention_forward
    understood = (*_TRANSLATED, *_PACKING, "position_ids", "target_dtype", "attn_implementation")
    yield function, matching(function, _from_transformers, understood)
