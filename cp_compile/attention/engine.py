"""The one loop that every strategy runs, forward and backward."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.attention import exchange, soft_masked
from cp_compile.attention.plan import Pairing, Plan
from cp_compile.attention.route import Route
from cp_compile.comm import collectives
from cp_compile.ir import expr
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.choice import choose
from cp_compile.kernels.interface import Scoring, Sums, Tiles, Upstream
from cp_compile.kernels.wire import Piece


class _Buffer(NamedTuple):
    """Queries or keys, the rank's own or visiting, with the results for them.

    The first of `tensors` and of `totals` is cut by heads. Each further one is a row operand or its gradient.
    """

    tensors: Sequence[Sequence[Tensor]]
    totals: Sequence[Accumulator]


class _Work(NamedTuple):
    """One call of a kernel."""

    by_query: Sequence[Tensor]  # q, and in the backward pass an `Upstream`
    kv: Sequence[Tensor]
    totals: Sequence[Accumulator]  # for the queries, and in the backward pass for the keys
    row_totals: Sequence[Accumulator]
    tiles: Tiles
    scoring: Scoring


class _Sweep(NamedTuple):
    """A group of heads whose first message is on its way."""

    first_head: int
    queries: _Buffer
    keys: _Buffer
    transfers: list[_Transfer]  # of the remote queries, and of the first round's keys


_Attend = Callable[[_Work], None]
#: Makes the totals for a buffer's tensors.
_Accumulators = Callable[[Sequence[Sequence[Tensor]]], Sequence[Accumulator]]


class Attention:
    """One call on one rank."""

    def __init__(
        self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], seed: Tensor | None
    ) -> None:
        self.plan, self.call, spec, parts = plan, plan.call, plan.call.spec, plan.masking
        self.q, self.k, self.v = map(_unit_stride, (q, k, v))
        scale, first_head = spec.scale * parts.factor, plan.heads.start
        self.scoring = Scoring(
            scale, plan.predicate, parts.score, operands, self.call.scalars, first_head, spec.dropout, seed
        )
        self.level: Tensor | None = None
        if plan.soft_masked is not None:
            self.scoring, self.level = soft_masked.levelled(plan, self.scoring, q)
        self._row_dims = _row_dims(self.scoring.mask, self.scoring.score)

    def forward(self) -> Sequence[Tensor]:
        """This rank's out and lse. The lse of a soft-masked row is short by `level`."""
        width = self.v.shape[-1]

        def totals(tensors: Sequence[Sequence[Tensor]]) -> list[Accumulator]:
            return [Accumulator.attention(tensors[0][0], width, self.plan.is_long)]

        def attend(work: _Work) -> None:
            (q,), (k, v), (result,), _, tiles, scoring = work
            choose(self.plan.kernel_options, q, k, v, tiles, scoring, None).forward(q, k, v, tiles, scoring, result)

        result = Accumulator.attention(self.q, width)
        for (heads, _), (part,), _ in self._sweeps([self.q], totals, lambda _: (), attend):
            result.take_heads(heads, part)
        if self.call.q_layout is None and self.call.kv_layout is not None:
            out, lse = result.current()
            result = Accumulator.attention(self.q, width)
            mine = torch.cat([out, lse[..., None]], -1)  # in one message, since latency is all
            for gathered in collectives.all_gather(self.call.group, mine)():
                result.add(Piece([gathered[..., :-1], gathered[..., -1]]))
        return result.result()

    def backward(self, upstream: Upstream, wanted: Sequence[int]) -> list[Tensor]:
        """Gradients of q, k, v and the `wanted` operands. For a replicated tensor, this rank's share."""
        dtype, operands, is_long = upstream.lse.dtype, self.scoring.operands, self.plan.is_long
        moving = [i for i in self._row_dims if i in wanted]
        operand_grads = {i: operands[i].new_zeros(operands[i].shape, dtype=dtype) for i in wanted if i not in moving}

        def query_totals(tensors: Sequence[Sequence[Tensor]]) -> list[Accumulator]:
            rows = dict(zip(self._row_dims, tensors[1:]))
            zeros = [self._zeros_for_operand(rows[i][0], i, dtype) for i in moving]
            return [Accumulator.gradients(tensors[0][0], is_long=is_long), *map(Accumulator.starting_from, zeros)]

        def attend(work: _Work) -> None:
            (q, *rest), (k, v), (dq, dkv), row_totals, tiles, scoring = work
            own = {i: self._as_operand(total.current()[0], i) for i, total in zip(moving, row_totals)}
            known, sums = Upstream(*rest), Sums(dq, dkv, operand_grads | own)
            choose(self.plan.kernel_options, q, k, v, tiles, scoring, known).backward(
                q, k, v, known, tiles, scoring, sums
            )

        lse = upstream.lse.nan_to_num(math.nan, math.inf, 0.0)
        by_query = [self.q, _unit_stride(upstream.grad_out), _unit_stride(upstream.out), lse]
        by_query += [upstream.grad_lse] if upstream.grad_lse is not None else []
        dq, dkv = Accumulator.gradients(self.q), Accumulator.gradients(self.k, self.v)
        sweeps = self._sweeps(by_query, query_totals, lambda x: [Accumulator.gradients(*x[0])], attend)
        for (heads, kv_heads), (of_queries, *by_row), (of_keys,) in sweeps:
            dq.take_heads(heads, of_queries)
            dkv.take_heads(kv_heads, of_keys)
            for i, total in zip(moving, by_row):
                grad = self._as_operand(total.current()[0], i).contiguous()
                operand_grads[i] = operand_grads[i].add_(grad) if heads.start else grad
        return [*dq.result(), *dkv.result(), *(operand_grads[i].to(operands[i].dtype) for i in wanted)]

    def _sweeps(
        self, by_query: Sequence[Tensor], query_totals: _Accumulators, key_totals: _Accumulators, attend: _Attend
    ) -> Iterator[tuple[tuple[slice, slice], Sequence[Accumulator], Sequence[Accumulator]]]:
        """Each group of heads, with the totals for the rank's own queries and keys.

        A group's first message sets out before the group ahead of it starts.
        """
        plan, operands = self.plan, self.scoring.operands
        rows = [[operands[i].movedim(dim, 0)[None, None]] for i, dim in self._row_dims.items()]

        def start(heads: slice, kv_heads: slice) -> _Sweep:
            tensors = [_of_heads(by_query, heads), *rows], [_of_heads([self.k, self.v], kv_heads)]
            queries, keys = (_Buffer(x, totals(x)) for x, totals in zip(tensors, (query_totals, key_totals)))
            transfers = [
                _Transfer(plan.remote_queries, queries, query_totals),
                _Transfer(plan.rounds[0].keys, keys, key_totals),
            ]
            _Transfer.start(*transfers)
            return _Sweep(heads.start, queries, keys, transfers)

        started = [start(*plan.head_groups[0])]
        for number, group in enumerate(plan.head_groups, 1):
            started += [start(*following) for following in plan.head_groups[number : number + 1]]
            yield group, *self._sweep(started.pop(0), key_totals, attend)

    def _sweep(
        self, sweep: _Sweep, key_totals: _Accumulators, attend: _Attend
    ) -> tuple[Sequence[Accumulator], Sequence[Accumulator]]:
        """Run the plan's rounds.

        A round's keys set out before the round ahead of it starts, and its results travel home during the next.
        """
        plan, (first_head, queries, keys, transfers) = self.plan, sweep
        transfer, remote_queries = transfers.pop(), transfers.pop()  # so that their buffers go once they are used
        deliver: Callable[[], None] | None = None
        for number, round_ in enumerate(plan.rounds, 1):
            is_last = number == len(plan.rounds)
            following = _Transfer(None if is_last else plan.rounds[number].keys, keys, key_totals)
            _Transfer.start(following)
            for pairing in round_.pairings:
                visitors = remote_queries.buffer() if pairing.has_remote_queries else queries
                self._run(pairing, first_head, visitors, transfer.buffer(), attend)
            if deliver:
                deliver()
                deliver = None  # it holds its messages
            deliver = _Transfer.finish(transfer, remote_queries) if is_last else _Transfer.finish(transfer)
            transfer = following
        if deliver:
            if not plan.remote_queries:
                queries.totals[0].result()  # it is complete, and can be merged while the keys' results travel
            deliver()
        return queries.totals, keys.totals

    def _run(self, pairing: Pairing, first_head: int, queries: _Buffer, keys: _Buffer, attend: _Attend) -> None:
        scoring = self.scoring
        if first_head:
            scoring = dataclasses.replace(scoring, first_head=scoring.first_head + first_head)
        if self._row_dims:
            rows = {i: self._as_operand(x, i) for i, (x,) in zip(self._row_dims, queries.tensors[1:])}
            scoring = dataclasses.replace(scoring, operands=[rows.get(i, x) for i, x in enumerate(scoring.operands)])
        tiles = pairing.tiles or self.plan.tiles(pairing, scoring.operands, self.q.device)
        if tiles.is_empty:
            return
        by_query, kv, by_row = queries.tensors[0], keys.tensors[0], queries.totals[1:]
        totals = [queries.totals[0], *keys.totals]
        if len(self.plan.head_parts) == 1:
            attend(_Work(by_query, kv, totals, by_row, tiles, scoring))
            return
        for heads, kv_heads in self.plan.head_parts:
            cuts = [x[:, heads] for x in by_query], [x[:, kv_heads] for x in kv]
            parts = [Accumulator(tensors[0], total.fields, total.merges) for tensors, total in zip(cuts, totals)]
            shifted = dataclasses.replace(scoring, first_head=scoring.first_head + heads.start)
            attend(_Work(*cuts, parts, by_row, tiles, shifted))
            for total, part, span in zip(totals, parts, (heads, kv_heads)):
                total.add(Piece(part.current(), head=span.start))

    def _as_operand(self, rows: Tensor, number: int) -> Tensor:
        """From ``(1, 1, row, ...)`` back to a row operand's own order of dimensions."""
        return rows[0, 0].movedim(0, self._row_dims[number])

    def _zeros_for_operand(self, rows: Tensor, number: int, dtype: torch.dtype) -> Tensor:
        """Shaped like `rows`, and contiguous in the operand's own order, as kernels want its gradient."""
        zeros = rows.new_zeros(self._as_operand(rows, number).shape, dtype=dtype)
        return zeros.movedim(self._row_dims[number], 0)[None, None]


class _Transfer:
    """The tensors that come along a route in the place of the rank's `own`. With no route they are its own."""

    def __init__(self, route: Route | None, own: _Buffer, totals: _Accumulators) -> None:
        self._own, self._buffer, self._totals = own, own, totals
        self._routes = [route, *(route.without_heads for _ in own.tensors[1:])] if route else []
        #: The message, and which of its buffers are this transfer's.
        self._awaited: list[tuple[exchange.Arrival, slice]] = []

    @staticmethod
    def start(*transfers: _Transfer) -> None:
        """All in one message."""
        if loads := [load for transfer in transfers for load in zip(transfer._routes, transfer._own.tensors)]:
            arrival, first = exchange.Arrival(loads), 0
            for transfer in (transfer for transfer in transfers if transfer._routes):
                transfer._awaited.append((arrival, slice(first, first + len(transfer._routes))))
                first += len(transfer._routes)

    def buffer(self) -> _Buffer:
        """It waits for the message."""
        if self._awaited:
            arrival, mine = self._awaited.pop()
            tensors = arrival.buffers()[mine]
            self._buffer = _Buffer(tensors, self._totals(tensors))
        return self._buffer

    @staticmethod
    def finish(*transfers: _Transfer) -> Callable[[], None] | None:
        """Start returning their results in one message. The function returned adds them to the owners' totals."""
        loads = [
            load
            for transfer in transfers
            for load in zip(transfer._routes, transfer.buffer().totals, transfer._own.totals)
        ]
        return exchange.send_back(loads) if loads else None


@functools.cache
def _row_dims(mask: expr.Expr, score: expr.Expr) -> dict[int, int]:
    """For each operand that travels with the queries, its dimension that runs over them."""
    return {load.value: load.args.index(expr.ROW) for load in expr.loads(mask, score) if expr.ROW in load.args}


def _of_heads(tensors: Sequence[Tensor], heads: slice) -> Sequence[Tensor]:
    """Kernels want one number for each row to be contiguous."""
    if heads.stop - heads.start == tensors[0].shape[1]:
        return tensors
    return [x[:, heads] if x.ndim == 4 else x[:, heads].contiguous() for x in tensors]


def _unit_stride(x: Tensor) -> Tensor:
    """Flash kernels read the last dimension densely, and ATen's does not check."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
