"""Passes a recurrence's state between the ranks, in messages whose size does not depend on the length.

A run of tokens is an affine map of the state that comes into it: ``transfer @ incoming + state``. Each rank computes
its runs from a state of zero, with their transfers and the incoming state's influence on each output. The ranks then
exchange the maps, and each corrects its results. The backward pass does the same in reverse, with the transposes.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.group import Group
from cp_compile.compat.autograd import recording_within_an_op
from cp_compile.ir.layout import Layout
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.kernels.recurrence import CHUNK, Tokens, recur

#: The most that a rank may hold.
RUNS = 2
#: The least that a kernel is given at once.
BLOCK = 512


class Block(NamedTuple):
    rows: slice  # of this rank's tokens
    #: The documents that it begins and ends, if it does.
    begins: int | None
    ends: int | None
    #: Where its first state is saved, unless it begins a document.
    slot: int | None


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass, which computes each block again."""

    influence: Tensor  # what each output reads of its run's incoming state: a vector as wide as the keys
    transfers: Tensor  # for each run, as far as that state reaches
    states: Tensor  # by slot


def allocate(tokens: Tokens, documents: int) -> tuple[Tensor, Tensor, Saved]:
    """The outputs, each document's last state, and what is saved. A CPU has more blocks, so that they fit its cache."""
    (batch, length, heads, width), keys, v = tokens.v.shape, tokens.k.shape[3], tokens.v

    def matrices(count: int, columns: int) -> Tensor:
        return v.new_empty(count, batch, heads, keys, columns, dtype=statistics_dtype(v.dtype))

    slots = 32 if v.is_cpu else 4
    saved = Saved(v.new_empty(batch, length, heads, keys), matrices(RUNS, keys), matrices(slots, width))
    return v.new_empty(v.shape), matrices(documents, width), saved


class Recurrence:
    """One call on one rank. Documents lie between `borders`, and each starts from its entry of `initial`, or zero."""

    def __init__(
        self, tokens: Tokens, initial: Tensor | None, borders: Sequence[int], layout: Layout, group: Group
    ) -> None:
        self._tokens, self._initial, self._borders, self._layout, self._group = tokens, initial, borders, layout, group

    def forward(self) -> tuple[Tensor, Tensor, Saved]:
        """A document's last state is zero on all ranks but one."""
        out, final, saved = allocate(self._tokens, len(self._borders) - 1)
        final.zero_()
        zero = torch.zeros_like(final[0])
        identity = torch.eye(zero.shape[2], dtype=zero.dtype, device=zero.device).expand_as(saved.transfers[0])
        runs, maps = self._runs(len(saved.states)), []
        # The states that lack the incoming state's part, each with its transfer and its run.
        pending: list[tuple[Tensor, Tensor | None, int]] = []
        transfer: Tensor | None
        for number, run in enumerate(runs):
            state, transfer = zero, identity
            for block in run:
                if block.begins is not None:
                    state, transfer = self._first_state(block, saved), None
                else:
                    pending.append((saved.states[block.slot].copy_(state), transfer, number))
                if transfer is None:
                    out[:, block.rows], state = recur(self._cut(block), state)
                else:
                    results = _recur_with_transfer(self._cut(block), state, transfer)
                    out[:, block.rows], state, saved.influence[:, block.rows], transfer = results
                    saved.transfers[number] = transfer
                if block.ends is not None:
                    pending.append((final[block.ends].copy_(state), transfer, number))
            maps.append((state, transfer))

        incoming = self._carry(maps, zero, is_reversed=False)
        for state, transfer, number in pending:
            if transfer is not None:
                state += transfer @ incoming[number]
        for run, state in zip(runs, incoming):
            for block in _reached(run):
                out[:, block.rows] += (_by_head(saved.influence, block, state) @ state).transpose(1, 2)
        return out, final, saved

    def backward(self, grad_out: Tensor, grad_final: Tensor | None, saved: Saved) -> list[Tensor]:
        """The gradients of the tokens' tensors, and then this rank's share of that of any initial states."""
        runs, zero = self._runs(len(saved.states)), torch.zeros_like(saved.states[0])

        def at_end(document: int) -> Tensor:
            return zero if grad_final is None else grad_final[document]

        maps = []
        for run, transfer in zip(runs, saved.transfers):
            grad, reached = zero, _reached(run)
            for block in reached:
                grad = grad + _by_head(saved.influence, block, zero).mT @ _by_head(grad_out, block, zero)
            if reached and reached[-1].ends is not None:
                grad = grad + transfer.mT @ at_end(reached[-1].ends)
            maps.append((grad, transfer.mT if reached and reached[-1].ends is None else None))

        grads = [x.new_empty(x.shape) for x in self._tokens if x is not None]
        grad_initial = [] if self._initial is None else [self._initial.new_zeros(self._initial.shape)]
        for run, grad in zip(runs, self._carry(maps, zero, is_reversed=True)):
            for block in reversed(run):
                upstream = grad_out[:, block.rows], grad if block.ends is None else at_end(block.ends)
                *parts, grad = _differentiate(self._cut(block), self._first_state(block, saved), *upstream)
                for whole, part in zip(grads, parts):
                    whole[:, block.rows] = part
                if grad_initial and block.begins is not None:
                    grad_initial[0][block.begins] = grad
        return grads + grad_initial

    def _runs(self, slots: int) -> list[list[Block]]:
        """This rank's runs, cut at the documents' borders and into blocks, no more of which than `slots` need one."""
        fewest = -(-self._layout.size(self._group.rank) // (slots - RUNS))
        size, free = max(BLOCK, -(-fewest // CHUNK) * CHUNK), itertools.count()
        return [list(self._blocks(*run, size, free)) for run in self._layout.stored_runs(self._group.rank)]

    def _blocks(self, start: int, stop: int, offset: int, size: int, free: Iterator[int]) -> Iterator[Block]:
        borders, first = self._borders, start
        while first < stop:
            document = bisect.bisect_right(borders, first) - 1
            last = min(first + size, stop, borders[document + 1])
            begins, ends = borders[document] == first, borders[document + 1] == last
            rows = slice(offset + first - start, offset + last - start)
            yield Block(rows, document if begins else None, document if ends else None, None if begins else next(free))
            first = last

    def _cut(self, block: Block) -> Tokens:
        return Tokens._make(x if x is None else x[:, block.rows] for x in self._tokens)

    def _first_state(self, block: Block, saved: Saved) -> Tensor:
        if block.begins is None:
            return saved.states[block.slot]
        state = torch.zeros_like(saved.states[0])
        return state if self._initial is None else state.copy_(self._initial[block.begins])

    def _carry(self, maps: Sequence[tuple[Tensor, Tensor | None]], zero: Tensor, is_reversed: bool) -> list[Tensor]:
        """The state that comes into each of this rank's runs, given their maps. A transfer of None is zero."""
        group, (keys, width) = self._group, zero.shape[2:]
        if group.size == 1:
            return [zero]
        message = zero.new_zeros(RUNS, *zero.shape[:3], width + keys)
        for slot, (state, transfer) in zip(message, maps):
            slot[..., :width], slot[..., width:] = state, 0 if transfer is None else transfer
        by_rank = list(map(iter, collectives.all_gather(group, message)()))
        in_order = [(owner, next(by_rank[owner])) for owner in self._layout.owners]
        step, state, incoming = -1 if is_reversed else 1, zero, []
        for owner, summary in in_order[::step]:
            incoming += [state] if owner == group.rank else []
            state = summary[..., :width] + summary[..., width:] @ state
        return incoming[::step]


def _reached(run: list[Block]) -> list[Block]:
    """The blocks that the run's incoming state reaches."""
    return list(itertools.takewhile(lambda block: block.begins is None, run))


def _by_head(x: Tensor, block: Block, like: Tensor) -> Tensor:
    return x[:, block.rows].transpose(1, 2).to(like.dtype)


def _recur_with_transfer(tokens: Tokens, state: Tensor, transfer: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The outputs and the last state, and then the influence and the transfer."""
    q, _, v, g, beta = tokens
    if beta is None:  # the transfer is diagonal
        decay = g.double().cumsum(1).to(state.dtype).exp() * transfer.diagonal(0, 2, 3).unsqueeze(1)
        influence = (q.unsqueeze(3) * decay.unflatten(2, (q.shape[2], -1))).flatten(2, 3)
        return *recur(tokens, state), influence, decay[:, -1].diag_embed()
    # The columns of a state do not mix, so the transfer goes along as further columns, with values of zero.
    widths = [v.shape[3], q.shape[3]]
    wide = tokens._replace(v=torch.nn.functional.pad(v, (0, widths[1])))
    (out, influence), (state, transfer) = (x.split(widths, 3) for x in recur(wide, torch.cat([state, transfer], 3)))
    return out, state, influence, transfer


def _differentiate(tokens: Tokens, state: Tensor, grad_out: Tensor, grad_state: Tensor) -> Sequence[Tensor]:
    with recording_within_an_op():
        tokens = Tokens._make(x if x is None else x.detach().requires_grad_() for x in tokens)
        state = state.detach().requires_grad_()
        out, last = recur(tokens, state)
        inputs = [x for x in (*tokens, state) if x is not None]
        return torch.autograd.grad((out, last), inputs, (grad_out.to(out.dtype), grad_state))
