"""``flex_attention``: its score and mask functions are expressions already."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from cp_compile.compat.dynamo import LEAVES_VMAP
from cp_compile.compat.sizes import hint
from cp_compile.ir import expr
from cp_compile.ir.expr import KV, B, Expr, H, Q, apply
from cp_compile.passes.capture.scores import ScoreLifter
from cp_compile.passes.capture.sdpa import masked
from cp_compile.passes.capture.site import Site, is_plain
from cp_compile.passes.masks.lifter import Opaque
from cp_compile.passes.nodes import aten, is_tensor, value


def capture(site: Site) -> bool:
    node = site.node
    if node.target is not torch.ops.higher_order.flex_attention:
        return False
    q, k, v, score_mod, blocks, scale, options, score_buffers, mask_buffers = node.args
    if not is_plain(q, k, v) or options.get("OUTPUT_MAX"):
        return False
    lifter = ScoreLifter(site.build, value(node)[0].dtype)
    try:
        score = _apply(site, lifter, score_mod, [lifter.score, B, H, Q, KV], score_buffers)
        visible = _apply(site, lifter, blocks[-1], [B, H, Q, KV], mask_buffers)
    except Opaque:
        return False
    visible = _within_blocks(site, lifter, expr.cast(visible, torch.bool), blocks)
    score = masked(expr.cast(score, lifter.score.dtype), visible)
    out, lse = site.attend([q, k, v], value(q).shape[:2], lifter, score, scale, 0.0)
    is_natural = options.get("BACKEND") == "FLASH"  # the other back ends give the lse in base 2
    site.replace_each([out, lse if is_natural else site.build(aten.div.Tensor, lse, math.log(2))])
    return True


def _apply(site: Site, lifter: ScoreLifter, function: Node, args: Sequence[Expr], captured: Sequence[Any]) -> Expr:
    graph = getattr(site.node.graph.owning_module, function.target).graph
    parameters = graph.find_nodes(op="placeholder")
    for parameter, arg in zip(parameters, args):
        lifter.known[parameter] = functools.partial(lambda arg, index: arg, arg)
    for parameter, buffer in zip(parameters[len(args) :], captured):
        lifter.known[parameter] = functools.partial(lifter.operand, buffer, site.node)
    lifter.required = set(graph.nodes)
    (result,) = graph.output_node().all_input_nodes
    return lifter.operand(result, graph.output_node(), ())


def _listed(counts: Tensor, columns: Tensor, width: Any) -> Tensor:
    """A block mask's lists of columns, as a table."""
    places = torch.arange(columns.shape[-1], device=columns.device)
    columns = torch.where(places < counts.unsqueeze(-1), columns.long(), width).clamp_max(width)
    return counts.new_zeros(*counts.shape, width + 1).scatter(-1, columns, 1) > 0


def _within_blocks(site: Site, lifter: ScoreLifter, visible: Expr, blocks: Sequence[Any]) -> Expr:
    """A hand-made block mask may say more than its function. One made from the function does not."""
    sizes, (q_length, kv_length) = blocks[-3:-1], (value(x).shape[2] for x in site.node.args[:2])
    is_default = all(hint(value(size)) >= 1 << 30 for size in sizes)
    if is_default or (_is_untouched(blocks) and _comes_from_square(blocks[3], hint(q_length) * hint(kv_length))):
        return visible
    block = [apply("floordiv", token, lifter.number(size)) for token, size in zip((Q, KV), sizes)]
    width = site.build.sizes((kv_length + value(sizes[1]) - 1) // value(sizes[1]))

    def listed(counts: Node | None, columns: Node | None) -> Expr:
        if counts is None:
            return expr.FALSE
        table = site.build.inline(_listed, counts, columns, width)
        return lifter.load(table, lifter.within(table, (B, H, *block)))

    return apply("or", apply("and", listed(*blocks[2:4]), visible), listed(*blocks[4:6]))


def _is_untouched(blocks: Sequence[Any]) -> bool:
    """Whether the lists, by rows and by columns, are just as ``create_block_mask`` returned them."""
    traces = (x.meta.get("stack_trace") or "" for x in blocks[2:10] if x is not None)
    return blocks[6] is not None and all("create_block_mask" in trace for trace in traces)


def _comes_from_square(node: Node, area: int) -> bool:
    """Whether the graph itself builds the block mask, from a dense one that we would rather not build."""
    seen, pending = set(), [node]
    while pending:
        node = pending.pop()
        if is_tensor(node) and value(node).dtype == torch.bool and hint(value(node).numel()) >= area:
            return any("vmap" in str(x.target) or LEAVES_VMAP in str(x.target) for x in node.graph.nodes)
        pending += [x for x in node.all_input_nodes if x not in seen]
        seen.update(node.all_input_nodes)
    return False
