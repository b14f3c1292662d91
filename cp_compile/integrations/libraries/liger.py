"""Stand-ins for Liger's kernels: their arithmetic, which Inductor fuses in its turn, and whose head we chunk."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.integrations.libraries.substitution import Function, matching

#: They choose among ways of computing one result.
_IGNORED = ("in_place", "row_mode", "accum_dtype", "ce_impl", "ce_mode", "chunk_mem_const", "position_ids")


def _stored(result: Tensor, like: Tensor) -> Tensor:
    """As a kernel leaves it."""
    return result.to(like.dtype).contiguous()


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, /, offset: float, casting_mode: Any) -> Any:
    if casting_mode not in ("llama", "gemma", "none"):
        return NotImplemented
    exact = x if casting_mode == "none" else x.float()
    normed = exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return _stored(normed, x)
    scaled = normed * (offset + weight.float()) if casting_mode == "gemma" else normed.to(x.dtype) * (offset + weight)
    return _stored(scaled, x)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, /, offset: float, casting_mode: Any) -> Any:
    total = _stored(x + residual, x)
    normed = _rms_norm(total, weight, eps, offset, casting_mode)
    return normed if normed is NotImplemented else (normed, total)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, /) -> Tensor:
    return _stored(F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps), x)


def _swiglu(a: Tensor, b: Tensor, /, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    return _stored(F.silu(a.float() * gate_multiplier).to(b.dtype) * b * down_multiplier, a)


def _geglu(a: Tensor, b: Tensor, /) -> Tensor:
    return _stored(F.gelu(a.float(), approximate="tanh").to(b.dtype) * b, a)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, /, rotary_dim: int | None = None) -> Any:
    """It reads the first half of the tables, and gives them no gradient."""
    width = rotary_dim or min(cos.shape[-1], q.shape[-1])
    if cos.ndim > 3:
        return NotImplemented
    cos, sin = (x.detach()[..., None, :, : width // 2] for x in (cos, sin))

    def rotated(x: Tensor) -> Tensor:
        first, second, rest = x[..., : width // 2], x[..., width // 2 : width], x[..., width:]
        joined = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
        return _stored(joined.transpose(1, 2), x).transpose(1, 2)

    return rotated(q), rotated(k)


def _cross_entropy(logits: Tensor, target: Tensor, /, **options: Any) -> Any:
    """The loss, no z-loss, and if they are asked for the accuracy and the predicted tokens."""
    exact, cap, counted = logits.float(), options.get("softcap"), target != options["ignore_index"]
    exact = exact if cap is None else (exact / cap).tanh() * cap
    log_probs, count = exact.log_softmax(-1), counted.sum().clamp_min(1)  # Liger may have replaced F.cross_entropy
    loss = F.nll_loss(log_probs, target, ignore_index=options["ignore_index"], reduction="none")
    if smoothing := options["label_smoothing"]:
        loss = (1 - smoothing) * loss - smoothing * counted * log_probs.mean(-1)
    loss = loss if options["reduction"] == "none" else loss.sum() / (count if options["reduction"] == "mean" else 1)
    accuracy = predicted = None
    if options.get("return_predicted_tokens") or options.get("return_token_accuracy"):
        predicted = torch.where(counted, exact.argmax(-1), -1)
        accuracy = ((predicted == target) & counted).float()
        accuracy = accuracy if options["reduction"] == "none" else accuracy.sum() / count
    asked = {"return_token_accuracy": accuracy, "return_predicted_tokens": predicted}
    return loss, None, *(x if options.get(name) else None for name, x in asked.items() if name in options)


def _fused_loss(hidden: Tensor, weight: Tensor, target: Tensor, /, bias: Tensor | None, **options: Any) -> Any:
    return _cross_entropy(F.linear(hidden, weight, bias), target, **options)


def _loss(logits: Tensor, target: Tensor, /, loss_dtype: torch.dtype | None = None, **options: Any) -> Any:
    loss, *others = _cross_entropy(logits, target, **options)
    return loss.to(loss_dtype or logits.dtype), *others


def _functional_loss(module: ModuleType) -> Function:
    """For the function around the fused loss, at whose test of a class attribute Dynamo 2.16 gives up."""
    output = module.CrossEntropyOutput

    def loss(hidden: Tensor, weight: Tensor, target: Tensor, /, bias: Tensor | None, **options: Any) -> Any:
        results = _fused_loss(hidden, weight, target, bias, **options)
        return results[0] if all(x is None for x in results[1:]) else output(*results)

    return matching(module.liger_fused_linear_cross_entropy, loss, _LOSS_OPTIONS, _IGNORED)


_LOSS_OPTIONS = (
    *("ignore_index", "label_smoothing", "reduction", "softcap", "return_token_accuracy", "return_predicted_tokens"),
)
_STAND_INS: dict[str, Function] = {
    "LigerRMSNormFunction": _rms_norm,
    "LigerFusedAddRMSNormFunction": _add_rms_norm,
    "LigerLayerNormFunction": _layer_norm,
    "LigerSiLUMulFunction": _swiglu,
    "LigerGELUMulFunction": _geglu,
    "LigerRopeFunction": _rope,
    "liger_rotary_pos_emb": _rope,
    "LigerFusedLinearCrossEntropyFunction": _fused_loss,
    "LigerCrossEntropyFunction": _loss,
}


def of_liger(module: ModuleType) -> Iterator[tuple[Any, Function]]:
    if module.__name__ == "liger_kernel.transformers.functional" and hasattr(module, "CrossEntropyOutput"):
        yield module.liger_fused_linear_cross_entropy, _functional_loss(module)
    for name, stand_in in _STAND_INS.items():
        if (function := vars(module).get(name)) and function.__module__ == module.__name__:
            further = _LOSS_OPTIONS if stand_in in (_loss, _fused_loss) else ()
            yield function, matching(function, stand_in, further, _IGNORED)
