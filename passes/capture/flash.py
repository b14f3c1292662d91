"""FlashAttention's form of attention, to which the stand-ins for its functions reduce their calls."""

import torch
from torch import Tensor

from cp_compile.ir import expr
from cp_compile.ir.expr import KV, B, H, Q, apply
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.passes.capture.scores import ScoreLifter
from cp_compile.passes.capture.sdpa import masked
from cp_compile.passes.capture.site import Site, is_plain
from cp_compile.passes.nodes import value


@torch.compiler.allow_in_graph
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None, scale: float, cap: float, drop: float
) -> tuple[Tensor, Tensor]:
    """Out and lse, with the heads ahead of the tokens. Capture replaces it, so this body gives little but shapes."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).to(statistics_dtype(q.dtype)) * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores if bias is None else scores + bias
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    weights = torch.nn.functional.dropout(scores.softmax(-1).nan_to_num(0.0), drop)
    return (weights.to(v.dtype) @ v).to(q.dtype), scores.logsumexp(-1)


def capture(site: Site) -> bool:
    node = site.node
    if node.target is not flash_attention or not is_plain(*node.args[:3]):
        return False
    q, k, v, visible, bias, scale, cap, drop = node.args
    lifter = ScoreLifter(site.build, value(q).dtype)
    score = lifter.score

    def entry(x: torch.fx.Node) -> expr.Expr:
        return lifter.operand(x, node, lifter.within(x, (B, H, Q, KV)[-value(x).ndim :]))

    if cap := float(value(cap)):
        score = apply("mul", apply("tanh", apply("div", score, cap)), cap)
    if bias is not None:
        score = apply("add", score, expr.cast(entry(bias), score.dtype))
    if visible is not None:
        score = masked(score, entry(visible))
    site.replace_each(site.attend([q, k, v], value(q).shape[:2], lifter, score, scale, drop))
    return True
