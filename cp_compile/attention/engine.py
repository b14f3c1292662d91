"""The one tile loop that every strategy runs, forward and backward."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile import collectives, expr
from cp_compile.attention.plan import Plan
from cp_compile.attention.route import Cargo, Route, Rows
from cp_compile.attention.sparsity import BUDGET
from cp_compile.expr import Values, apply
from cp_compile.kernels.choice import choose
from cp_compile.kernels.interface import ALL, Scoring, Tiles, Upstream


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def tokens_major(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty ``(B, H, S, width)`` tensor stored as ``(B, S, H, width)``, as projections want it."""
    batch, heads, tokens = like.shape[:3]
    return like.new_empty((batch, tokens, heads, width), dtype=dtype).transpose(1, 2)


class _Softmax:
    """Attention over the keys seen so far, in at least float32."""

    def __init__(self, q: Tensor, width: int) -> None:
        self.out = tokens_major(q, width, statistics_dtype(q.dtype)).zero_()
        self.lse = self.out.new_full(q.shape[:3], -math.inf)

    def merge(self, index: tuple[Rows, ...], out: Tensor, lse: Tensor) -> None:
        total = torch.logaddexp(self.lse[index], lse)
        share = (lse - total).exp_().nan_to_num_(0.0)  # -inf less -inf: no key so far
        self.out[index] = self.out[index].lerp_(out.to(share.dtype), share[..., None])
        self.lse[index] = total


class _Traffic:
    """One side's tensors on their way through the steps.

    The next route's transfer starts before this one's buffers are used, and results travel home
    during the step after. So at most two buffers visit a rank at any time.
    """

    def __init__(self, routes: Sequence[Route], cargo: Sequence[Cargo]) -> None:
        self._routes, self._cargo = routes, cargo
        self._arriving = [routes[0].send(x) for x in cargo]
        self._deliver: Callable[[], None] | None = None
        self.buffers: list[Tensor] = []

    def enter(self, step: int) -> bool:
        """Have the buffers of `step` ready. Returns whether they are new."""
        route = self._routes[step]
        if step and route is self._routes[step - 1]:
            return False
        self.buffers = [wait() for wait in self._arriving]
        following = next((other for other in self._routes[step:] if other is not route), None)
        self._arriving = [following.send(x) for x in self._cargo] if following else []
        return True

    def leaves(self, step: int) -> bool:
        return step + 1 == len(self._routes) or self._routes[step + 1] is not self._routes[step]

    def send_back(self, step: int, results: Sequence[Cargo], deliver: Callable[..., None]) -> None:
        """`deliver` is called later with an index into the local tokens and each result's part there."""
        self.finish()
        waits = [self._routes[step].send_back(x) for x in results]

        def wait_and_deliver() -> None:
            for parts in zip(*[wait() for wait in waits]):
                deliver(*parts)

        self._deliver = wait_and_deliver

    def finish(self) -> None:
        if self._deliver:
            self._deliver()
        self._deliver = None


class Attention:
    """One call on one rank."""

    def __init__(
        self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], seed: Tensor | None
    ) -> None:
        self.plan, self.call, spec = plan, plan.call, plan.call.spec
        self.q, self.k, self.v = map(_unit_stride, (q, k, v))
        parts = plan.masking
        self.scoring = Scoring(
            spec.scale * parts.factor, plan.predicate, parts.score, operands, self.call.scalars, 0, spec.dropout, seed
        )
        self.level: Tensor | None = None
        self._is_divided = self.call.group.size > 1
        if plan.sunk_rows is not None:
            self._level_sunk_rows(plan.sunk_rows)
        reads = expr.loads(self.scoring.mask, self.scoring.score)
        self.row_dims = {load.value: load.args.index(expr.ROW) for load in reads if expr.ROW in load.args}

    def _level_sunk_rows(self, sunk: Tensor) -> None:
        """Give sunk rows the program's own scores, less their maximum, which would swallow the lse."""
        call, scoring, q = self.call, self.scoring, self.q
        score = expr.var("score", statistics_dtype(q.dtype))
        whole = expr.cast(call.spec.score, score.dtype)
        b, h, kv = (torch.arange(size, device=q.device) for size in (*q.shape[:2], call.kv_length))
        positions = torch.arange(call.q_length, device=q.device)
        if call.q_layout:
            positions = call.q_layout.positions(call.group.rank, q.device)
        self.level = q.new_zeros(q.shape[:3], dtype=score.dtype)
        for rows in sunk.flatten(0, 1).any(0)[positions].nonzero().split(1 + BUDGET // (len(b) * len(h) * len(kv))):
            variables = {"b": b[:, None, None, None], "h": h[:, None, None], "q": positions[rows], "row": rows}
            variables |= {"kv": kv, "score": self.level.new_zeros(())}
            peak = Values(variables, scoring.operands, call.scalars)(whole).amax(-1).nan_to_num(0.0, neginf=0.0)
            self.level[:, :, rows[:, 0]] = peak * sunk[:, :, positions[rows[:, 0]]]
        level = expr.load(len(scoring.operands) + 1, [expr.B, expr.H, expr.ROW], score.dtype)
        raw = apply("div", score, self.plan.masking.factor)
        exact = apply("sub", expr.rewrite(whole, lambda node, _: raw if node is score else None), level)
        function = apply("where", self.plan.is_sunk, exact, scoring.score)
        self.scoring = dataclasses.replace(scoring, score=function, operands=[*scoring.operands, sunk, self.level])

    def _steps(self, extra: Sequence[Tensor]) -> Iterator[tuple[int, bool, bool, Tiles | None, Scoring]]:
        """Per step: its number, whether the queries and the keys are new, and its tiles if it has any work."""
        steps, operands = self.plan.steps, list(self.scoring.operands)
        rows = [Cargo(operands[number], dim, False) for number, dim in self.row_dims.items()]
        self.queries = _Traffic([step.queries for step in steps], [*map(Cargo, (self.q, *extra)), *rows])
        self.keys = _Traffic([step.keys for step in steps], [Cargo(self.k), Cargo(self.v)])
        for number, step in enumerate(steps):
            new_queries, new_keys = self.queries.enter(number), self.keys.enter(number)
            for operand, buffer in zip(self.row_dims, self.queries.buffers[1 + len(extra) :]):
                operands[operand] = buffer
            tiles = step.tiles or self.plan.tiles(step, operands, self.q.device)
            first_head = step.queries.heads[self.call.group.rank].start
            scoring = dataclasses.replace(self.scoring, operands=tuple(operands), first_head=first_head)
            yield number, new_queries, new_keys, tiles if tiles.kinds.any() else None, scoring
        self.queries.finish()
        self.keys.finish()

    def forward(self) -> tuple[Tensor, Tensor]:
        """This rank's out and lse. The lse of a sunk row is short by `level`."""
        width = self.v.shape[-1]
        result = _Softmax(self.q, width)

        def deliver(out: Any, lse: Any) -> None:
            result.merge(out[0], out[1], lse[1])

        for step, new_queries, _, tiles, scoring in self._steps(()):
            q, (k, v) = self.queries.buffers[0], self.keys.buffers
            if new_queries:
                at_home = self._stays(self.plan.steps[step].queries, q, self.q)
                partial = result if at_home else _Softmax(q, width)
            if tiles:
                kernel = choose(self.call.spec.kernel, q, v, tiles, scoring, False, self._is_divided)
                for piece in kernel.forward(q, k, v, tiles, scoring):
                    partial.merge((piece.batch, ALL, piece.rows), piece.out, piece.lse)
            if self.queries.leaves(step) and not at_home:
                self.queries.send_back(step, [Cargo(partial.out.to(q.dtype)), Cargo(partial.lse)], deliver)
        if self.call.q_layout is None and self.call.kv_layout is not None:
            mine = torch.cat([result.out, result.lse[..., None]], -1)  # in one message, since latency is all
            result = _Softmax(self.q, width)
            for part in collectives.all_gather(self.call.group, mine)():
                result.merge((ALL,), part[..., :-1], part[..., -1])
        return result.out.to(self.q.dtype), result.lse

    def backward(self, upstream: Upstream, wanted: Sequence[int]) -> list[Tensor]:
        """Gradients of q, k, v and the `wanted` operands. For a replicated tensor, this rank's share."""
        dtype, operands = upstream.lse.dtype, self.scoring.operands
        grads = [tokens_major(x, x.shape[-1], dtype).zero_() for x in (self.q, self.k, self.v)]
        operand_grads = {i: operands[i].new_zeros(operands[i].shape, dtype=dtype) for i in wanted}
        moving = [i for i in self.row_dims if i in wanted]
        lse = upstream.lse.masked_fill(upstream.lse == -math.inf, 0.0)
        extra = [_unit_stride(upstream.grad_out), _unit_stride(upstream.out), lse]
        extra += [upstream.grad_lse] if upstream.grad_lse is not None else []

        def adding_to(*totals: Tensor) -> Callable[..., None]:
            def deliver(*parts: Any) -> None:
                for total, (index, term) in zip(totals, parts):
                    total[index] += term

            return deliver

        for step, new_queries, new_keys, tiles, scoring in self._steps(extra):
            (q, *rest), (k, v), routes = self.queries.buffers, self.keys.buffers, self.plan.steps[step]
            if new_queries:
                q_at_home = self._stays(routes.queries, q, self.q)
                dq, targets = grads[0], operand_grads
                if not q_at_home:
                    dq = torch.zeros_like(q, dtype=dtype)
                    targets = targets | {i: dq.new_zeros(scoring.operands[i].shape) for i in moving}
            if new_keys:
                k_at_home = self._stays(routes.keys, k, self.k)
                dk, dv = grads[1:] if k_at_home else (torch.zeros_like(x, dtype=dtype) for x in (k, v))
            if tiles:
                known = Upstream(rest[0], rest[1], rest[2], rest[3] if len(extra) > 3 else None)
                kernel = choose(self.call.spec.kernel, q, v, tiles, scoring, len(extra) > 3, self._is_divided)
                for piece in kernel.backward(q, k, v, known, tiles, scoring, targets):
                    dq[piece.batch, :, piece.rows] += piece.dq
                    dk[piece.batch, :, piece.columns] += piece.dk
                    dv[piece.batch, :, piece.columns] += piece.dv
            if self.keys.leaves(step) and not k_at_home:
                self.keys.send_back(step, [Cargo(x.to(k.dtype)) for x in (dk, dv)], adding_to(*grads[1:]))
            if self.queries.leaves(step) and not q_at_home:
                results = [Cargo(dq.to(q.dtype)), *(Cargo(targets[i], self.row_dims[i], False) for i in moving)]
                self.queries.send_back(step, results, adding_to(grads[0], *(operand_grads[i] for i in moving)))
        return [x.to(self.q.dtype) for x in grads] + [operand_grads[i].to(operands[i].dtype) for i in wanted]

    @staticmethod
    def _stays(route: Route, buffer: Tensor, local: Tensor) -> bool:
        """Whether the buffer is the local tensor itself, so that results need no way back."""
        return not route.is_remote and buffer.shape == local.shape


def _unit_stride(x: Tensor) -> Tensor:
    """Flash kernels read the last dimension densely, and ATen's does not check."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
