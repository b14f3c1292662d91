"""Rows whose scores are all hugely negative, such as those of left padding under ``finfo.min``. See `masking`."""

import dataclasses

import torch
from torch import Tensor

from cp_compile.attention.plan import Plan
from cp_compile.attention.sparsity import BUDGET
from cp_compile.ir import expr
from cp_compile.ir.expr import Values, apply
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.kernels.interface import Scoring


def levelled(plan: Plan, scoring: Scoring, q: Tensor) -> tuple[Scoring, Tensor]:
    """Give soft-masked rows the program's own scores less their maximum, the level, which would swallow the lse."""
    call, soft_masked = plan.call, plan.soft_masked
    assert soft_masked is not None
    score = expr.var("score", statistics_dtype(q.dtype))
    program = expr.cast(call.spec.score, score.dtype)
    b, h, kv = (torch.arange(size, device=q.device) for size in (*q.shape[:2], call.kv_length))
    level, positions = q.new_zeros(q.shape[:3], dtype=score.dtype), plan.queries.device_positions
    for rows in plan.own_soft_masked_rows.split(1 + BUDGET // (len(b) * len(h) * len(kv))):
        variables = {"b": b[:, None, None, None], "h": h[:, None, None], "q": positions[rows], "row": rows}
        variables |= {"kv": kv, "score": level.new_zeros(())}
        peak = Values(variables, scoring.operands, call.scalars)(program).amax(-1).nan_to_num(0.0, neginf=0.0)
        level[:, :, rows[:, 0]] = peak * soft_masked[:, :, positions[rows[:, 0]]]
    own_level = expr.load(len(scoring.operands) + 1, [expr.B, expr.H, expr.ROW], score.dtype)
    raw = apply("div", score, plan.masking.factor)
    exact = apply("sub", expr.rewrite(program, lambda node, _: raw if node is score else None), own_level)
    function = apply("where", plan.is_soft_masked, exact, scoring.score)
    return dataclasses.replace(scoring, score=function, operands=[*scoring.operands, soft_masked, level]), level
