"""The collectives as custom ops.

Inductor may order independent nodes differently on ranks whose shards differ in size. So every op
that communicates takes the token that the one before it returned.
"""

from typing import Any

import torch
from torch import Tensor

from cp_compile.comm import collectives, shuffle
from cp_compile.comm.agreement import Agreement
from cp_compile.comm.checksum import checksums
from cp_compile.comm.group import Group
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ops.library import define, new_token


def _gather(x: Tensor, shard: list[int], group: str, token: Tensor | None) -> list[Tensor]:
    return [collectives.gather(Group.named(group), x, Shard.decode(shard)), new_token(x)]


def _reshard(x: Tensor, source: list[int], target: list[int], rank: int, group: str, token: Any) -> list[Tensor]:
    return [collectives.reshard(Group.named(group), x, Shard.decode(source), Shard.decode(target)), new_token(x)]


def _fake_reshard(x: Tensor, source: list[int], target: list[int], rank: int, *_: Any) -> list[Tensor]:
    shape = Shard.decode(source).shape(x.shape, None)
    return [x.new_empty(Shard.decode(target).shape(shape, rank)), new_token(x)]


def _all_reduce(tensors: list[Tensor], op: str, group: str, token: Tensor | None) -> list[Tensor]:
    return [*collectives.all_reduce(Group.named(group), tensors, op), new_token(tensors[0])]


def _start_sum(tensors: list[Tensor], number: int, group: str, token: Tensor | None) -> list[Tensor]:
    flat = collectives.pack(tensors)
    ranks = Group.named(group)
    ranks.state.sums_in_flight[number] = collectives.start_sum(ranks, flat)
    return [flat, new_token(flat)]


def _finish_sum(
    flat: Tensor, number: int, counts: list[int], dtype: torch.dtype, group: str, token: Any
) -> list[Tensor]:
    wait = Group.named(group).state.sums_in_flight.pop(number)
    wait()
    return [*(part.to(dtype, copy=True) for part in flat.split(counts)), new_token(flat)]


def _shuffle(group: str, source: list[int], target: list[int], index: Tensor, is_padded: bool) -> shuffle.Shuffle:
    """An index that a device computed is compared first, since it shapes the messages."""
    ranks = Group.named(group)
    if not index.is_cpu:
        name = ranks.read(checksums([index])).tolist()
        Agreement(ranks, {("step", ""): "a look-up", ("data", "that indexes the sequence"): name})
    return shuffle.Shuffle(ranks, Shard.decode(source), Shard.decode(target), index, is_padded)


def _scan(x: Tensor, shard: list[int], name: str, group: str, token: Tensor | None) -> list[Tensor]:
    return [shuffle.scan(Group.named(group), x, Shard.decode(shard), name), new_token(x)]


def _fake_like_first(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), new_token(x)]


gather = define(
    "gather(Tensor x, SymInt[] shard, str group, Tensor? token) -> Tensor[]",
    _gather,
    lambda x, shard, *_: [x.new_empty(Shard.decode(shard).shape(x.shape, None)), new_token(x)],
    _gather,
)
reshard = define(
    "reshard(Tensor x, SymInt[] source, SymInt[] target, int rank, str group, Tensor? token) -> Tensor[]",
    _reshard,
    _fake_reshard,
    _reshard,
)
all_reduce = define(
    "all_reduce(Tensor[] tensors, str op, str group, Tensor? token) -> Tensor[]",
    _all_reduce,
    lambda tensors, *_: [*(x.new_empty(x.shape) for x in tensors), new_token(tensors[0])],
    _all_reduce,
)
#: The two halves of a sum over the ranks, paired by `number`. Nothing else may read the buffer between them.
start_sum = define(
    "start_sum(Tensor[] tensors, int number, str group, Tensor? token) -> Tensor[]",
    _start_sum,
    lambda tensors, *_: [collectives.pack(tensors), new_token(tensors[0])],
)
finish_sum = define(
    "finish_sum(Tensor flat, int number, SymInt[] counts, ScalarType dtype, str group, Tensor? token) -> Tensor[]",
    _finish_sum,
    lambda flat, number, counts, dtype, *_: [
        *(flat.new_empty(count, dtype=dtype) for count in counts),
        new_token(flat),
    ],
)
pull = define(
    "pull(Tensor x, Tensor index, SymInt[] source, SymInt[] target, bool is_padded, int rank, str group,"
    " Tensor? token) -> Tensor[]",
    lambda x, index, source, target, is_padded, rank, group, token: [
        _shuffle(group, source, target, index, is_padded).pull(x),
        new_token(x),
    ],
    lambda x, index, source, target, is_padded, rank, *_: [
        x.new_empty(Shard.decode(target).at(source[0]).shape(x.shape, rank)),
        new_token(x),
    ],
)
push = define(
    "push(Tensor base, Tensor values, Tensor index, SymInt[] source, SymInt[] target, bool is_padded,"
    " bool accumulate, str group, Tensor? token) -> Tensor[]",
    lambda base, values, index, source, target, is_padded, accumulate, group, token: [
        _shuffle(group, source, target, index, is_padded).push(base, values, accumulate),
        new_token(base),
    ],
    _fake_like_first,
)
scan = define(
    "scan(Tensor x, SymInt[] shard, str name, str group, Tensor? token) -> Tensor[]", _scan, _fake_like_first, _scan
)
COLLECTIVES = (gather, reshard, all_reduce, start_sum, finish_sum, pull, push, scan)

halo_index = define(
    "halo_index(SymInt[] layout, int stride, int margin, SymInt padding) -> Tensor",
    lambda layout, *geometry: shuffle.halo_index(Layout.decode(layout), *geometry),
    lambda layout, stride, margin, padding: torch.empty(
        shuffle.with_halo(Layout.decode(layout), stride, margin).length, dtype=torch.int64, device="cpu"
    ),
)


def _copy(x: Tensor, token: Tensor) -> Tensor:
    return x.clone()


#: A copy of `x` that is not ready before the token is.
copy_after = define("copy_after(Tensor x, Tensor token) -> Tensor", _copy, fake=_copy, replay=_copy)
#: A token that is not ready before `x` is.
token_after = define("token_after(Tensor x) -> Tensor", new_token, fake=new_token, replay=new_token)
