"""``scaled_dot_product_attention`` and ``varlen_attn``."""

import math

import torch

from cp_compile.compat.tensors import is_foreign_subclass, is_torch_function
from cp_compile.ir import expr
from cp_compile.ir.expr import KV, Expr, Q, apply
from cp_compile.ir.sizes import same
from cp_compile.passes.capture.scores import ScoreLifter
from cp_compile.passes.capture.site import Site, batch_and_head, is_plain
from cp_compile.passes.nodes import arguments, aten, name_of, value, values


def masked(score: Expr, visible: Expr) -> Expr:
    return apply("where", visible, score, -math.inf)


def capture(site: Site) -> bool:
    name = name_of(site.node)
    return (name == "scaled_dot_product_attention" and _sdpa(site)) or (name == "_varlen_attn" and _varlen(site))


def _sdpa(site: Site) -> bool:
    node = site.node
    if not is_torch_function(node.target):
        return False
    named = arguments(node, aten.scaled_dot_product_attention.default)
    tensors, mask = [named[name] for name in ("query", "key", "value")], named["attn_mask"]
    if not is_plain(node, *tensors) or (mask is not None and is_foreign_subclass(value(mask))):
        return False
    # The result's type is that of the operands after autocast.
    lifter, lead = ScoreLifter(site.build, value(node).dtype), value(node).shape[:-2]
    score = lifter.score
    if mask is not None:
        index = (*batch_and_head(lifter, lead), Q, KV)[len(lead) + 2 - value(mask).ndim :]
        entry = lifter.operand(mask, node, lifter.within(mask, index))
        if entry.dtype == torch.bool:
            score = masked(score, entry)
        else:
            autocast = value(tensors[0]).dtype != lifter.dtype
            entry = expr.cast(entry, lifter.dtype) if autocast else entry
            score = apply("add", score, expr.cast(entry, score.dtype))
    if value(named["is_causal"]):
        score = masked(score, apply("le", KV, Q))
    out, _ = site.attend(tensors, lead, lifter, score, named["scale"], named["dropout_p"])
    site.replace(node, out)
    return True


def _varlen(site: Site) -> bool:
    """Documents lie end to end. A window counts from the end of each, as in FlashAttention."""
    build, named = site.build, arguments(site.node, torch.ops.torch_attn._varlen_attn.default)
    packed = [named[name] for name in ("query", "key", "value")]
    if not is_plain(*packed) or named.get("seqused_k") is not None or named.get("block_table") is not None:
        return False
    lifter = ScoreLifter(build, value(packed[0]).dtype)
    documents, distances = [], []
    for x, borders, token in ((packed[0], named["cu_seq_q"], Q), (packed[1], named["cu_seq_k"], KV)):
        borders = build.cast(borders, torch.int64)
        positions = build.iota(value(x).shape[0], value(x).device)
        document = build(aten.searchsorted.Tensor, borders, positions, right=True)
        documents.append(lifter.load(document, (token,)))
        distances.append(apply("sub", token, lifter.load(borders, (documents[-1],))))
    if named["cu_seq_q"] is named["cu_seq_k"] and same(*(value(x).shape[0] for x in packed[:2])):
        distances = [Q, KV]
    visible = apply("eq", *documents)
    left, right = values(named["window_size"] or [-1, -1])
    for width, (a, b) in ((left, distances), (0 if named["is_causal"] else right, distances[::-1])):
        if width >= 0:
            visible = apply("and", visible, apply("le", a, apply("add", b, lifter.number(width))))
    tensors = [build(aten.permute.default, x, [1, 0, 2]) for x in packed]
    lead = [1, value(packed[0]).shape[1]]
    out, lse = site.attend(tensors, lead, lifter, masked(lifter.score, visible), named["scale"], 0.0)
    out, lse = (build(aten.squeeze.dim, x, 0) for x in (out, lse))
    site.replace_each([build(aten.permute.default, out, [1, 0, 2]), lse])
    return True
