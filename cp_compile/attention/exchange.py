"""Carries tensors along routes, and results back. Whatever leaves together takes one collective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cp_compile.attention.route import Route, Runs
from cp_compile.comm import collectives
from cp_compile.kernels import copies
from cp_compile.kernels.accumulator import Accumulator, tokens_major
from cp_compile.kernels.wire import Field, Packing, Payload, Record, View


class _End(NamedTuple):
    """A message as one of its ends sees it. For each peer in turn, it has each route's records in turn."""

    sizes: list[int]  # bytes by peer
    packings: list[Packing]  # by route
    in_place: Sequence[View] = ()  # the buffers, if kernels can read them where they arrive

    @staticmethod
    def of(ends: Sequence[Runs], records: Sequence[Record], ranks: int, device: torch.device) -> _End:
        peers = np.concatenate([runs.peer for runs in ends])
        sizes = np.concatenate([runs.rows * record.nbytes(runs.heads) for runs, record in zip(ends, records)])
        order, offsets = np.argsort(peers, kind="stable"), np.empty_like(sizes)
        offsets[order] = sizes[order].cumsum() - sizes[order]
        by_route = np.split(offsets, np.cumsum([len(runs.peer) for runs in ends])[:-1])
        packings = [
            Packing(record, np.stack([runs.row, runs.rows, runs.head, runs.heads, starts], 1), runs.length, device)
            for runs, record, starts in zip(ends, records, by_route)
        ]
        return _End(np.bincount(peers, sizes, ranks).astype(np.int64).tolist(), packings)


def _ends(routes: tuple[Route, ...], records: tuple[Record, ...]) -> tuple[_End, _End]:
    """The owner's and the taker's."""
    first, key = routes[0], (tuple(map(id, routes)), records)
    if key not in first.messages:
        sides = [route.given for route in routes], [route.taken for route in routes]
        owner, taker = (_End.of(runs, records, first.group.size, first.tokens.device) for runs in sides)
        if len(routes) == 1 and not first.in_sequence:
            taker = taker._replace(in_place=records[0].views(0, first.heads, first.taken.length))
        first.messages[key] = owner, taker
    return first.messages[key]


def _start(route: Route, loads: Sequence[Sequence[Tensor]], source: _End, target: _End) -> Callable[[], Tensor]:
    message = loads[0][0].new_empty(sum(source.sizes), dtype=torch.uint8)
    for tensors, packing in zip(loads, source.packings):
        copies.pack(tensors, Payload(message, packing))
    return collectives.exchange_bytes(route.group, message, source.sizes, target.sizes)


class Arrival:
    """Each route's tensors on their way to its takers."""

    def __init__(self, loads: Sequence[tuple[Route, Sequence[Tensor]]]) -> None:
        self._routes, tensors = zip(*loads)
        records = tuple(Record(each[0].shape[0], tuple(map(Field.of, each))) for each in tensors)
        owner, self._taker = _ends(self._routes, records)
        self._wait = _start(self._routes[0], tensors, owner, self._taker)
        self._buffers: list[Sequence[Tensor]] | None = None

    def buffers(self) -> list[Sequence[Tensor]]:
        """By route. It waits for the message."""
        if self._buffers is None:
            message = self._wait()
            del self._wait  # it holds what was sent
            self._buffers = self._unpack(message)
        return self._buffers

    def _unpack(self, message: Tensor) -> list[Sequence[Tensor]]:
        routes, packings = self._routes, self._taker.packings
        if self._taker.in_place:
            return [[view.of(message) for view in self._taker.in_place]]
        buffers: list[Sequence[Tensor]] = []
        for route, packing in zip(routes, packings):
            shape = packing.record.batch, route.heads, packing.rows
            buffers.append([tokens_major(shape, field, message.device) for field in packing.record.fields])
            copies.unpack(buffers[-1], Payload(message, packing))
        return buffers


def send_back(loads: Sequence[tuple[Route, Accumulator, Accumulator]]) -> Callable[[], None]:
    """Start returning the takers' total of each route. The function returned adds what arrives to the owner's."""
    routes, results, totals = zip(*loads)
    owner, taker = _ends(routes, tuple(Record(total.shape[0], total.fields) for total in totals))
    wait = _start(routes[0], [result.current() for result in results], taker, owner)

    def deliver() -> None:
        message = wait()
        for total, packing in zip(totals, owner.packings):
            total.add(Payload(message, packing))

    return deliver
