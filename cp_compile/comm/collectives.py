"""Communication within one context-parallel group. The same calls serve gloo and NCCL."""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cp_compile.comm.group import Group
from cp_compile.compat.tensors import uncounted
from cp_compile.ir.layout import Layout, Shard

_COMBINE: dict[str, Callable[..., Tensor]] = {"max": torch.amax, "min": torch.amin, "prod": torch.prod}


def _all_to_all(outgoing: Tensor, incoming: Tensor, *args: Any, **kwargs: Any) -> Any:
    return dist.all_to_all_single(incoming, outgoing, *args, **kwargs)


def exchange_bytes(group: Group, outgoing: Tensor, sent: list[int], expected: list[int]) -> Callable[[], Tensor]:
    """Start sending the next ``sent[r]`` bytes to each rank r, and receiving ``expected[r]`` from it.

    Returns a function that waits, and gives what arrived, in rank order.
    """
    incoming = outgoing.new_empty(sum(expected))
    finish = group.start(_all_to_all, outgoing, incoming, expected, sent)

    def wait() -> Tensor:
        finish()
        return incoming

    return wait


def exchange(group: Group, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Callable[[], Tensor]:
    """The same for ``parts[r]``, and a tensor of ``shapes[r]`` from each rank r. They arrive as one flat tensor."""
    sent, dtype = [part.numel() for part in parts], parts[0].dtype
    if all(part is parts[0] for part in parts):
        outgoing = parts[0].expand(len(parts), *parts[0].shape).clone(memory_format=torch.contiguous_format).view(-1)
    else:
        outgoing = parts[0].new_empty(sum(sent))
        for slot, part in zip(outgoing.split(sent), parts):
            slot.view(part.shape).copy_(part)
    # Bytes, because neither backend takes every dtype.
    sizes = [count * dtype.itemsize for count in sent], [math.prod(shape) * dtype.itemsize for shape in shapes]
    wait = exchange_bytes(group, outgoing.view(torch.uint8), *sizes)
    return lambda: wait().view(dtype)


def unpack(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    return [x.view(shape) for x, shape in zip(flat.split([math.prod(shape) for shape in shapes]), shapes)]


def all_gather(group: Group, x: Tensor) -> Callable[[], list[Tensor]]:
    """Start collecting every rank's `x`, all of one shape."""
    shapes = [x.shape] * group.size
    wait = exchange(group, [x] * group.size, shapes)
    return lambda: unpack(wait(), shapes)


def _share_bytes(group: Group, data: bytes, sizes: list[int]) -> Callable[[], np.ndarray]:
    """Start collecting every rank's `data`, end to end. It goes from host to host."""
    with uncounted():
        outgoing = torch.frombuffer(bytearray(data * group.size), dtype=torch.uint8)
        wait = exchange_bytes(group, outgoing, [len(data)] * group.size, sizes)

    def result() -> np.ndarray:
        with uncounted():
            return wait().numpy()

    return result


def all_gather_numbers(group: Group, numbers: Sequence[int]) -> Callable[[], list[list[int]]]:
    """Start collecting, for each of `numbers`, its value on each rank."""
    mine = np.array(numbers, np.int64).tobytes()
    wait = _share_bytes(group, mine, [len(mine)] * group.size)
    return lambda: wait().view(np.int64).reshape(group.size, -1).T.tolist()


def all_gather_object(group: Group, x: Any) -> list[Any]:
    mine = pickle.dumps(x)
    (sizes,) = all_gather_numbers(group, [len(mine)])()
    stream = io.BytesIO(_share_bytes(group, mine, sizes)().tobytes())
    return [pickle.load(stream) for _ in sizes]


def broadcast(group: Group, x: Tensor) -> Tensor:
    """Rank 0's `x`."""
    mine = x.flatten()[: x.numel() * (group.rank == 0)]
    return exchange(group, [mine] * group.size, [x.shape] + [(0,)] * (group.size - 1))().view(x.shape)


def connect(group: Group, device: torch.device) -> None:
    """Call it when all ranks are known to be here. NCCL's first collectives block the host until the others come."""
    if device.type not in group.state.connected:
        group.state.connected.add(device.type)
        with uncounted():
            x = torch.zeros(1, device=device)
            all_gather(group, x)()
            start_sum(group, x)()


def gather(group: Group, local: Tensor, shard: Shard) -> Tensor:
    """The full tensor, contiguous, on every rank."""
    full = _assemble(group, [shard.expose(local, shard.layout.size(group.rank))] * group.size, shard, local.shape)
    group.state.gathered_bytes += full.nbytes
    return full


def reduce_scatter(group: Group, full: Tensor, shard: Shard) -> Tensor:
    """This rank's part of the sum of all ranks' `full`. Gloo's own sends as much as an all-reduce."""
    parts = [shard.take(full, rank) for rank in range(group.size)]
    shape = parts[group.rank].shape
    return exchange(group, parts, [shape] * group.size)().view(group.size, *shape).sum(0)


def _trade(group: Group, local: Tensor, source: Shard, target: Shard) -> Tensor:
    """From a shard of one dimension to a shard of another."""
    tokens = source.layout.size(group.rank)
    parts = [source.expose(target.take(local, rank), tokens) for rank in range(group.size)]
    return _assemble(group, parts, source, target.shape(local.shape, group.rank))


def _assemble(group: Group, parts: Sequence[Tensor], shard: Shard, shape: Sequence[int]) -> Tensor:
    """Send ``parts[r]``, tokens first, to rank r, and join what arrives along the sharded dimension of `shape`."""
    layout, mine = shard.layout, parts[group.rank]
    shapes = [(layout.size(rank), *mine.shape[1:]) for rank in range(group.size)]
    shards = unpack(exchange(group, parts, shapes)(), shapes)
    full = mine.new_empty(shard.shape(shape, None))
    tokens = shard.expose(full, layout.length)
    for rank, part in enumerate(shards):
        for start, stop, offset in layout.stored_runs(rank):
            tokens[start:stop] = part.narrow(0, offset, stop - start)
    return full


def overlaps(source: Layout, target: Layout) -> list[tuple[int, int, int]]:
    """The sequence in order, as ``(owner in source, owner in target, tokens)``."""
    pieces, i, j, start = [], 0, 0, 0
    while start < source.length:
        stop = min(source.stops[i], target.stops[j])
        pieces.append((source.owners[i], target.owners[j], stop - start))
        i, j, start = i + (source.stops[i] == stop), j + (target.stops[j] == stop), stop
    return pieces


def reshard(group: Group, local: Tensor, source: Shard, target: Shard) -> Tensor:
    """Move to another layout of the same sequence, or to another dimension. Only entries that change owner travel."""
    if source.dim != target.dim:
        return _trade(group, local, source, target)
    if source.outer != target.outer:
        source, target = source.flattened(), target.flattened()
    me, pieces = group.rank, overlaps(source.layout, target.layout)
    result = local.new_empty(target.shape(local.shape, me))
    old, new = source.expose(local, source.layout.size(me)), target.expose(result, target.layout.size(me))

    def by_peer(tokens: Tensor, runs: list[tuple[int, int]]) -> list[list[Tensor]]:
        views: list[list[Tensor]] = [[] for _ in range(group.size)]
        for (peer, _), view in zip(runs, tokens.split([count for _, count in runs])):
            views[peer].append(view)
        return views

    leaving = by_peer(old, [(to, count) for owner, to, count in pieces if owner == me])
    arriving = by_peer(new, [(owner, count) for owner, to, count in pieces if to == me])
    staying, leaving[me], arriving[me] = list(zip(arriving[me], leaving[me])), [], []
    shapes = [(sum(map(len, views)), *new.shape[1:]) for views in arriving]
    is_needed = any(owner != to for owner, to, _ in pieces)  # on any rank
    wait = exchange(group, [torch.cat([old[:0], *views]) for views in leaving], shapes) if is_needed else None
    for slot, tokens in staying:
        slot.copy_(tokens)
    slots = [view for views in arriving for view in views]
    for slot, tokens in zip(slots, unpack(wait(), [slot.shape for slot in slots]) if wait else ()):
        slot.copy_(tokens)
    return result


def reduced_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is summed in float32, so that the error does not grow with the ranks."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.promote_types(dtype, torch.int64)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one dtype, end to end, in the dtype in which they are reduced."""
    flat = tensors[0].new_empty(sum(x.numel() for x in tensors), dtype=reduced_dtype(tensors[0].dtype))
    for slot, x in zip(unpack(flat, [x.shape for x in tensors]), tensors):
        slot.copy_(x)
    return flat


def start_sum(group: Group, flat: Tensor) -> Callable[[], None]:
    """Start summing `flat` in place."""
    return group.start(dist.all_reduce, flat, dist.ReduceOp.SUM)


def all_reduce(group: Group, tensors: Sequence[Tensor], op: str) -> list[Tensor]:
    """Reduce tensors of one dtype in one message."""
    flat = pack(tensors)
    if op == "sum":
        start_sum(group, flat)()
    else:  # the backends' own maximum drops NaNs
        flat = _COMBINE[op](torch.stack(all_gather(group, flat)()), 0)
    return [slot.to(tensors[0].dtype, copy=True) for slot in unpack(flat, [x.shape for x in tensors])]
