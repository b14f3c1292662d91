"""The tensor that a compiled graph returns in place of a whole activation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cp_compile import collectives, ops, options
from cp_compile import torch_internals as internals
from cp_compile.agreement import Agreement, verify
from cp_compile.collectives import Group
from cp_compile.layout import Shard, dim_order
from cp_compile.lazy import LazyTensor, untraced
from cp_compile.mesh import find_group
from cp_compile.passes.boundaries import Edge
from cp_compile.torch_internals import pytree

aten = torch.ops.aten
Tree = TypeVar("Tree")
_PATIENCE = 0.0  # stands for the group's own timeout: the ranks asked for the gather, so a late one is only slow
_GATHERED_ALONE = (
    "used a sharded output as a whole tensor, and not all ranks did the same. Call cp_compile.full(output) on every "
    "rank first, or set outputs='full'. If the other ranks are only slow, raise gather_timeout."
)


def _gather(local: Tensor, shard: list[int], group: str, identity: str, timeout: float) -> Tensor:
    if not group:
        return local.clone(memory_format=torch.contiguous_format)
    Group.named(group).watch.meet(identity, timeout, _GATHERED_ALONE)
    verify(Group.named(group))
    Group.named(group).state.ledger.end_chain()
    return collectives.gather(Group.named(group), local, Shard.decode(shard))


_gather_op = ops.define(
    "gather_output(Tensor local, SymInt[] shard, str group, str identity, float timeout) -> Tensor",
    _gather,
    lambda local, shard, *_: local.new_empty(Shard.decode(shard).shape(local.shape, None)),
)


@dataclass(eq=False)
class Contents:
    """What a sharded tensor shares with its aliases."""

    data: Tensor  # this rank's shard, or the whole tensor once `is_whole`
    edge: Edge
    group: Group
    identity: str  # the same on all ranks
    timeout: float
    is_whole: bool = False
    gathered: Tensor | None = None
    lent: int | None = None

    @property
    def like(self) -> Tensor:
        return self.data


class ShardedTensor(LazyTensor):
    """A tensor of the global shape, of which each rank stores its own tokens.

    A graph compiled with ``backend="cp"`` takes it as it is. Any other use gathers it, once, so every
    rank must make that use. After it has been written to, it is the gathered tensor.
    """

    _contents: Contents

    @property
    def local(self) -> Tensor:
        """This rank's part. Gradients flow through it as if the ranks' losses were added."""
        return _local_of(self)

    @property
    def positions(self) -> Tensor:
        """The index along `sharded_dim` of each entry of `local`."""
        entries = torch.arange(self.shape[self.sharded_dim], device=self.device)
        return self._shard().at(0).take(entries, self._contents.group.rank)

    @property
    def sharded_dim(self) -> int:
        return self._contents.edge.dim

    def _shard(self) -> Shard:
        edge = self._contents.edge
        return ops.edge_shard(*edge, edge.length(self), self._contents.group.size)

    def _whole(self, timeout: float | None = None) -> Tensor:
        contents = self._contents
        if contents.is_whole:
            return contents.data
        whole = contents.gathered
        if whole is None:
            place = self._shard().encode(), contents.group.name, contents.identity
            whole = _gather_op(contents.data, *place, contents.timeout if timeout is None else timeout)
            order = dim_order(self)
            whole = whole.permute(order).contiguous().permute([order.index(dim) for dim in range(self.ndim)])
            contents.gathered = None if internals.is_fake(whole) else whole
        return whole

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op is aten.add.Tensor and internals.in_backward() and _are_alike(*args):  # gradients meet
            total = self._stored + args[1]._stored * kwargs.get("alpha", 1)
            return _wrap(total, self._contents, self.shape, "+")
        return None

    def _write_back(self, whole: Tensor) -> None:
        self._stored.copy_(self._shard().take(whole, self._contents.group.rank))

    # Dynamo sees the stored tensor as an input. The metadata holds no length, so one graph serves all.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._notice_writes()
        contents = self._contents
        return ["_stored"], (contents.edge, contents.group, contents.is_whole)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> ShardedTensor:
        edge, group, is_whole = metadata
        return ShardedTensor(Contents(tensors["_stored"], edge, group, "traced", _PATIENCE, is_whole), shape, strides)

    @untraced
    def __repr__(self) -> str:  # type: ignore[override]
        """It gathers nothing, so a log line or a debugger on one rank is safe."""
        group = self._contents.group
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, sharded_dim={self.sharded_dim}, "
            f"rank={group.rank} of {group.size})"
        )


def _are_alike(a: ShardedTensor, b: Any) -> bool:
    if not isinstance(b, ShardedTensor):
        return False
    return a.shape == b.shape and a.__tensor_flatten__() == b.__tensor_flatten__() and not a._contents.is_whole


def _wrap(local: Tensor, like: Contents, shape: Any, suffix: str) -> ShardedTensor:
    # A local size that looked static on some ranks only would make the ranks recompile at different times.
    local = local.detach()
    internals.maybe_mark_dynamic(local, like.edge.dim)
    return ShardedTensor(Contents(local, like.edge, like.group, like.identity + suffix, like.timeout), shape)


class Place(NamedTuple):
    """Where an output of a graph lies."""

    edge: Edge
    shard: Shard
    group: Group
    identity: str

    @staticmethod
    def of(x: ShardedTensor) -> Place:
        return Place(x._contents.edge, x._shard(), x._contents.group, x._contents.identity)

    def local_gradient(self, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedTensor):
            check_gradients(self.group, self.identity, {0: grad})
        elif grad.__tensor_flatten__()[1] == (self.edge, self.group, False):
            return grad._stored
        return self.shard.take(grad._whole() if isinstance(grad, ShardedTensor) else grad, self.group.rank)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, contents: Contents, length: int) -> ShardedTensor:
        shard = ops.edge_shard(*contents.edge, length, contents.group.size)
        ctx.place = Place(contents.edge, shard, contents.group, contents.identity)
        ctx.set_materialize_grads(False)
        return _wrap(local, contents, shard.shape(local.shape, None), "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None if grad is None else ctx.place.local_gradient(grad), None, None


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        x._notice_writes()
        contents = x._contents
        ctx.like = Contents(torch.empty(0), contents.edge, contents.group, contents.identity, contents.timeout)
        ctx.shape = x.shape
        return x._shard().take(contents.data, contents.group.rank) if contents.is_whole else contents.data.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _wrap(grad, ctx.like, ctx.shape, "'")


def check_gradients(group: Group, call: str, grads: Mapping[int, Any]) -> None:
    """Each rank uses its own part of an upstream gradient, so all must hold the same one for each output.

    The caller must `verify` before it writes a gradient.
    """
    facts = {("gradient", f"of output {number}"): internals.unbatched(x) for number, x in grads.items()}
    place = {("step", ""): f"the backward pass of call {call}", ("gradient", "reaches a set of outputs that"): [*grads]}
    Agreement(group, place | facts)


def from_local(local: Tensor, edge: Edge, length: int, group: Group, identity: str, timeout: float) -> ShardedTensor:
    return _FromLocal.apply(local, Contents(local, edge, group, identity, timeout), length)


_local_of: Callable[[ShardedTensor], Tensor] = untraced(lambda x: _Stored.apply(x))


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, contents: Contents) -> ShardedTensor:
        shard = ops.edge_shard(*contents.edge, contents.edge.length(x), contents.group.size)
        return _wrap(shard.take(x, contents.group.rank), contents, x.shape, "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad._whole(_PATIENCE) if isinstance(grad, ShardedTensor) else grad, None


@untraced
def shard(x: Tensor, dim: int, mesh: Any = None) -> ShardedTensor:
    """Keep only this rank's part of `x` along `dim`. Every rank passes the same, whole tensor."""
    if not isinstance(x, Tensor) or not -x.ndim <= dim < x.ndim:
        found = f"one of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"cp_compile.shard needs a tensor that has a dimension {dim}, but got {found}.")
    x, settings = full(x), options.resolve(options.parse({"mesh": mesh}))
    group, identity = find_group(settings.mesh)[0], ""
    if group.size > 1:
        group.watch.timeout = settings.timeout
        group.state.ledger.begin_call("shard", takes_shards=False)
        agreement = Agreement(group, {("step", ""): f"shard(x, {dim % x.ndim})", ("input", "of shard"): x}, x.device)
        agreement.finish()
        identity = str(agreement.number)
    return _Shard.apply(x, Contents(x, Edge(dim % x.ndim), group, identity, settings.gather_timeout))


def full(tree: Tree) -> Tree:
    """`tree` with a plain, whole tensor for each `ShardedTensor`. Call it on every rank."""

    def gathered(x: LazyTensor) -> Tensor:
        if isinstance(x, ShardedTensor) and not torch.compiler.is_compiling():
            x._whole(_PATIENCE)
        return x.clone()

    return pytree.tree_map_only(LazyTensor, gathered, tree)
