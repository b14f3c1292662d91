"""Collectives for ops that read along the sequence: look-ups by index, halos and scans."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard

_MOST_RUNS = 16


def _directory(shard: Shard, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each entry of the sharded dimension: the rank that holds it, and where."""
    layout = shard.layout
    in_order = sorted(
        (*run, rank, layout.size(rank)) for rank in set(layout.owners) for run in layout.stored_runs(rank)
    )
    runs = [(stop - start, rank, offset - start, size) for start, stop, offset, rank, size in in_order]
    table = torch.tensor(runs, device=device)
    owners, shift, size = table[:, 1:].repeat_interleave(table[:, 0], 0, output_size=layout.length).unbind(1)
    rows = torch.arange(layout.length, device=device) + shift + size * torch.arange(shard.outer, device=device)[:, None]
    return owners.repeat(shard.outer), rows.flatten()


class Shuffle:
    """Entry i of the target stands for entry ``index[i]`` of the source. The index is replicated.

    With `is_padded`, an index out of range stands for zeros. Otherwise it means what it does in Python.
    """

    def __init__(self, group: Group, source: Shard, target: Shard, index: Tensor, is_padded: bool) -> None:
        self.group, self.source, self.target = group, source, target
        (holder, row), (taker, place) = (_directory(x, index.device) for x in (source, target))
        if is_padded:
            inside = (index >= 0) & (index < len(holder))
            index, taker, place = index[inside], taker[inside], place[inside]
        holder, row = holder[index], row[index]
        #: Entries that travel, by ``(holder, taker)``.
        self.counts = torch.bincount(holder * group.size + taker, minlength=group.size**2).view(group.size, -1).cpu()
        self.counts.fill_diagonal_(0)
        held, taken = holder == group.rank, taker == group.rank
        stays = held & taken
        held, taken = held & ~stays, taken & ~stays
        self._own_rows, self._own_places = row[stays], place[stays]
        self._rows = row[held][taker[held].argsort(stable=True)]
        self._places = place[taken][holder[taken].argsort(stable=True)]

    def _exchange(self, x: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
        tokens, me = x.movedim(self.source.dim, 0), self.group.rank
        parts = tokens[rows.to(x.device, non_blocking=True)].split(counts[me].tolist())
        shapes = [(count, *tokens.shape[1:]) for count in counts[:, me].tolist()]
        return collectives.exchange(self.group, parts, shapes)().view(int(counts[:, me].sum()), *tokens.shape[1:])

    def _copy_own(self, target: Tensor, places: Tensor, source: Tensor, rows: Tensor, accumulate: bool) -> None:
        """The entries that stay on this rank. Beside a halo they are a few runs, which need no index."""
        target, source = (x.movedim(self.source.dim, 0) for x in (target, source))
        breaks = ((places.diff() != 1) | (rows.diff() != 1)).nonzero()[:, 0] + 1
        if len(breaks) >= _MOST_RUNS:
            target.index_put_((places.to(target.device),), source[rows.to(source.device)], accumulate)
        elif len(rows):
            firsts = [0, *breaks.tolist()]
            sizes = [stop - start for start, stop in itertools.pairwise([*firsts, len(rows)])]
            write = Tensor.add_ if accumulate else Tensor.copy_
            for place, row, size in zip(places[firsts].tolist(), rows[firsts].tolist(), sizes):
                write(target.narrow(0, place, size), source.narrow(0, row, size))

    def pull(self, x: Tensor) -> Tensor:
        """This rank's part of ``source[index]``."""
        result = x.new_zeros(self.target.at(self.source.dim).shape(x.shape, self.group.rank))
        self._copy_own(result, self._own_places, x, self._own_rows, accumulate=False)
        result.movedim(self.source.dim, 0)[self._places.to(x.device)] = self._exchange(x, self._rows, self.counts)
        return result

    def push(self, base: Tensor, values: Tensor, accumulate: bool) -> Tensor:
        """This rank's part of the source after ``source[index] = values``, or ``+=``."""
        result = base.clone(memory_format=torch.contiguous_format)
        self._copy_own(result, self._own_rows, values, self._own_places, accumulate)
        arrived = self._exchange(values, self._places, self.counts.T)
        result.movedim(self.source.dim, 0).index_put_((self._rows.to(base.device),), arrived, accumulate)
        return result


def with_halo(layout: Layout, stride: int, margin: int) -> Layout:
    """The inputs that a convolution's outputs in `layout` read, with `margin` more strides after each run."""
    stops = ((stop + (number + 1) * margin) * stride for number, stop in enumerate(layout.stops))
    return Layout(layout.owners, tuple(stops))


def halo_index(layout: Layout, stride: int, margin: int, padding: int) -> Tensor:
    """The position of each entry of `with_halo`. It stays on the CPU, so that no device is waited for."""
    runs = [torch.arange(start * stride, (stop + margin) * stride, device="cpu") for _, start, stop in layout.runs()]
    return torch.cat(runs) - padding


_SCANS: dict[str, Callable[..., Tensor]] = {"cumsum": torch.add, "cumprod": torch.mul, "logcumsumexp": torch.logaddexp}


def scan(group: Group, x: Tensor, shard: Shard, name: str) -> Tensor:
    """Scan each run, exchange the runs' totals, and carry into each run the total before it."""
    layout, running = shard.layout, getattr(torch, name)
    result = x.to(collectives.reduced_dtype(x.dtype), memory_format=torch.contiguous_format, copy=True)
    mine = [number for number, owner in enumerate(layout.owners) if owner == group.rank]
    sizes = [stop - start for start, stop, _ in layout.stored_runs(group.rank)]
    tokens = result.movedim(shard.dim, 0)
    runs = tokens.split(sizes)
    for run in runs:
        run.copy_(running(run, 0))
    shapes = [(layout.owners.count(rank), *tokens.shape[1:]) for rank in range(group.size)]
    totals = torch.cat([tokens[:0], *(run[-1:] for run in runs)])
    by_rank = [
        iter(part) for part in collectives.unpack(collectives.exchange(group, [totals] * group.size, shapes)(), shapes)
    ]
    before = running(torch.stack([next(by_rank[owner]) for owner in layout.owners]), 0)
    for number, run in zip(mine, runs):
        if number:
            _SCANS[name](run, before[number - 1], out=run)
    return result.to(x.dtype)
