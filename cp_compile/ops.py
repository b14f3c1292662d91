"""The collectives as graph nodes, and the markers at a graph's edge.

Inductor may order independent nodes differently on ranks whose shards differ in size. So every op
that communicates takes the token that the one before it returned.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cp_compile import collectives, noise, shuffle
from cp_compile.agreement import Agreement
from cp_compile.checksum import checksums
from cp_compile.collectives import Group
from cp_compile.layout import Layout, Shard, Size, dim_order
from cp_compile.lowering import lower_to_random
from cp_compile.torch_internals import OpOverload, library_of

_library = torch.library.Library("cp_compile", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], replay: Any = None) -> OpOverload:
    """Register an op that accepts any strides. CUDA graphs cannot capture it.

    With `replay`, that function is an overload which they can. See `replayable`.
    """
    name = schema.partition("(")[0]
    overloads = [(name, run, (torch.Tag.cudagraph_unsafe,))] + [(f"{name}.replayable", replay, ())] * bool(replay)
    for overload, function, tags in overloads:
        _library.define(overload + schema.removeprefix(name), tags=(torch.Tag.flexible_layout, *tags))
        _library.impl(overload, torch.compiler.disable(torch.no_grad()(function)), "CompositeExplicitAutograd")
        torch.library.register_fake(f"cp_compile::{overload}", fake, lib=_library)
    return getattr(torch.ops.cp_compile, name).default


def replayable(op: Any) -> OpOverload | None:
    """The twin of one of our ops that CUDA graphs may capture, if it has one."""
    return getattr(op.overloadpacket, "replayable", None) if library_of(op) == "cp_compile" else None


def new_token(like: Tensor) -> Tensor:
    """On the op's own device, since CUDA graphs end at a CPU tensor."""
    return torch.empty(1, dtype=torch.uint8, device=like.device)


def _gather(x: Tensor, shard: list[int], group: str, token: Tensor | None) -> list[Tensor]:
    return [collectives.gather(Group.named(group), x, Shard.decode(shard)), new_token(x)]


def _reshard(x: Tensor, source: list[int], target: list[int], rank: int, group: str, token: Any) -> list[Tensor]:
    return [collectives.reshard(Group.named(group), x, Shard.decode(source), Shard.decode(target)), new_token(x)]


def _all_reduce(tensors: list[Tensor], op: str, group: str, token: Tensor | None) -> list[Tensor]:
    return [*collectives.all_reduce(Group.named(group), tensors, op), new_token(tensors[0])]


#: The waits of the sums in flight, by the address of their buffers.
_sums: dict[int, Callable[[], None]] = {}


def _start_sum(tensors: list[Tensor], group: str, token: Tensor | None) -> list[Tensor]:
    flat = collectives.pack(tensors)
    _sums[flat.data_ptr()] = collectives.start_sum(Group.named(group), flat)
    return [flat, new_token(flat)]


def _finish_sum(flat: Tensor, counts: list[int], dtype: torch.dtype, group: str, token: Any) -> list[Tensor]:
    _sums.pop(flat.data_ptr())()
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
    lambda x, source, target, rank, *_: [x.new_empty(Shard.decode(target).shape(x.shape, rank)), new_token(x)],
    _reshard,
)
all_reduce = define(
    "all_reduce(Tensor[] tensors, str op, str group, Tensor? token) -> Tensor[]",
    _all_reduce,
    lambda tensors, *_: [*(x.new_empty(x.shape) for x in tensors), new_token(tensors[0])],
    _all_reduce,
)
#: The two halves of a sum over the ranks. Nothing else may read the buffer that passes between them.
start_sum = define(
    "start_sum(Tensor[] tensors, str group, Tensor? token) -> Tensor[]",
    _start_sum,
    lambda tensors, *_: [collectives.pack(tensors), new_token(tensors[0])],
)
finish_sum = define(
    "finish_sum(Tensor flat, SymInt[] counts, ScalarType dtype, str group, Tensor? token) -> Tensor[]",
    _finish_sum,
    lambda flat, counts, dtype, *_: [*(flat.new_empty(count, dtype=dtype) for count in counts), new_token(flat)],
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
#: A copy of `x` that is not ready before the token is.
copy_after = define("copy_after(Tensor x, Tensor token) -> Tensor", *[lambda x, token: x.clone()] * 3)
#: Float32 in [0, 1) for each index. Inductor fuses it with its readers.
uniform = define(
    "uniform(Tensor seed, Tensor index) -> Tensor",
    lambda seed, index: noise.uniform(seed, [index >> 32, index]).contiguous(),
    lambda seed, index: index.new_empty(index.shape, dtype=torch.float32),
)
lower_to_random(uniform)
#: A token that is not ready before `x` is.
token_after = define("token_after(Tensor x) -> Tensor", new_token, new_token, new_token)


# Markers give AOTAutograd local shapes at the edge of a graph whose inside is still whole. Each is the
# other's derivative, and partitioning removes both.


def edge_shard(dim: int, outer: int, length: Size, ranks: int) -> Shard:
    """Between graphs, a sequence always has the zigzag layout of its own length."""
    return Shard(dim, Layout.zigzag(length, ranks), outer)


def _never_runs(*_: Any) -> Tensor:
    raise AssertionError("a boundary marker survived partitioning")


def _fake_marker(rank_of: Callable[[int], int | None]) -> Callable[..., Tensor]:
    def fake(x: Tensor, dim: int, outer: int, length: Size, ranks: int, rank: int) -> Tensor:
        shape = edge_shard(dim, outer, length, ranks).shape(x.shape, rank_of(rank))
        return torch.empty_permuted(shape, dim_order(x), dtype=x.dtype, device=x.device)

    return fake


_MARKER = "(Tensor x, int dim, int outer, SymInt length, int ranks, int rank) -> Tensor"
to_local = define(f"to_local{_MARKER}", _never_runs, _fake_marker(lambda rank: rank))
from_local = define(f"from_local{_MARKER}", _never_runs, _fake_marker(lambda rank: None))
#: Says that `dim` is a sequence, for attention that has to stay as the program wrote it.
sequence_axis = define("sequence_axis(Tensor x, int dim) -> Tensor", _never_runs, lambda x, dim: torch.empty_like(x))
#: Names a graph's output during the trace that finds which outputs are sharded.
probe = define("probe(Tensor x, int number) -> Tensor", _never_runs, lambda x, number: torch.empty_like(x))


def _register_derivative(op: OpOverload, derivative: Callable[..., Tensor]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rest = inputs[1:]

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return derivative(grad, *ctx.rest), *[None] * len(ctx.rest)

    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)


_register_derivative(to_local, from_local)
_register_derivative(from_local, to_local)
_register_derivative(sequence_axis, lambda grad, dim: grad)
_register_derivative(probe, lambda grad, number: grad)
