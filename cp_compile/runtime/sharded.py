"""The tensor that a compiled graph returns in place of a full activation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cp_compile import options
from cp_compile.comm import collectives
from cp_compile.comm.agreement import Agreement, verify
from cp_compile.comm.group import Group
from cp_compile.comm.mesh import find_group
from cp_compile.compat.autograd import in_backward, unbatched
from cp_compile.compat.dynamo import maybe_mark_dynamic
from cp_compile.compat.tensors import is_fake, pytree
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Shard
from cp_compile.ir.sizes import dim_order
from cp_compile.ops.library import define
from cp_compile.runtime.lazy import LazyTensor, untraced

aten = torch.ops.aten
Tree = TypeVar("Tree")
_GATHERED_ALONE = (
    "used a sharded output as a full tensor, and not all ranks did the same. Call cp_compile.full(output) on every "
    "rank first, or set outputs='full'. If the other ranks are only slow, raise gather_timeout."
)


def _gather(local: Tensor, shard: list[int], group: str, identity: str, timeout: float | None) -> Tensor:
    if not group:
        return local.clone(memory_format=torch.contiguous_format)
    Group.named(group).watchdog.meet(identity, timeout, _GATHERED_ALONE)
    verify(Group.named(group))
    Group.named(group).state.checksums.end_chain()
    return collectives.gather(Group.named(group), local, Shard.decode(shard))


_gather_op = define(
    "gather_output(Tensor local, SymInt[] shard, str group, str identity, float? timeout) -> Tensor",
    _gather,
    lambda local, shard, *_: local.new_empty(Shard.decode(shard).shape(local.shape, None)),
)


@dataclass(eq=False)
class Contents:
    """What a sharded tensor shares with its aliases."""

    data: Tensor  # this rank's shard, or the full tensor once `is_materialized`
    boundary: BoundaryShard
    group: Group
    identity: str  # the same on all ranks
    timeout: float | None  # of a gather that nobody asked for. None leaves it to the watchdog
    is_materialized: bool = False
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
        return self._shard().positions(self._contents.group.rank, self.device)

    @property
    def sharded_dim(self) -> int:
        return self._contents.boundary.dim

    def _shard(self) -> Shard:
        boundary = self._contents.boundary
        return boundary.shard(boundary.length(self), self._contents.group.size)

    def _full(self, is_requested: bool = False) -> Tensor:
        """Where the gather `is_requested` by name, a rank that is late is only slow."""
        contents = self._contents
        if contents.is_materialized:
            return contents.data
        full_tensor = contents.gathered
        if full_tensor is None:
            place = self._shard().encode(), contents.group.name, contents.identity
            full_tensor = _gather_op(contents.data, *place, None if is_requested else contents.timeout)
            order = dim_order(self)
            full_tensor = (
                full_tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(self.ndim)])
            )
            contents.gathered = None if is_fake(full_tensor) else full_tensor
        return full_tensor

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op is aten.add.Tensor and in_backward() and _are_alike(*args):  # gradients meet
            total = self._stored + args[1]._stored * kwargs.get("alpha", 1)
            return _wrap(total, self._contents, self.shape, "+")
        return None

    def _write_back(self, full_tensor: Tensor) -> None:
        self._stored.copy_(self._shard().take(full_tensor, self._contents.group.rank))

    # Dynamo sees the stored tensor as an input. The metadata holds no length, so one graph serves all.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._notice_writes()
        contents = self._contents
        return ["_stored"], (contents.boundary, contents.group, contents.is_materialized)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> ShardedTensor:
        boundary, group, is_materialized = metadata
        return ShardedTensor(
            Contents(tensors["_stored"], boundary, group, "traced", None, is_materialized), shape, strides
        )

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
    return a.shape == b.shape and a.__tensor_flatten__() == b.__tensor_flatten__() and not a._contents.is_materialized


def _wrap(local: Tensor, like: Contents, shape: Any, suffix: str) -> ShardedTensor:
    # A local size that looked static on some ranks only would make the ranks recompile at different times.
    local = local.detach()
    maybe_mark_dynamic(local, like.boundary.dim)
    return ShardedTensor(Contents(local, like.boundary, like.group, like.identity + suffix, like.timeout), shape)


class Origin(NamedTuple):
    """Which output of a graph a shard is, and how it is sharded."""

    boundary: BoundaryShard
    shard: Shard
    group: Group
    identity: str

    @staticmethod
    def of(x: ShardedTensor) -> Origin:
        return Origin(x._contents.boundary, x._shard(), x._contents.group, x._contents.identity)

    def local_gradient(self, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedTensor):
            check_gradients(self.group, self.identity, {0: grad})
        elif grad.__tensor_flatten__()[1] == (self.boundary, self.group, False):
            return grad._stored
        return self.shard.take(grad._full() if isinstance(grad, ShardedTensor) else grad, self.group.rank)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, contents: Contents, length: int) -> ShardedTensor:
        shard = contents.boundary.shard(length, contents.group.size)
        ctx.origin = Origin(contents.boundary, shard, contents.group, contents.identity)
        ctx.set_materialize_grads(False)
        return _wrap(local, contents, shard.shape(local.shape, None), "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None if grad is None else ctx.origin.local_gradient(grad), None, None


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        x._notice_writes()
        contents = x._contents
        ctx.like = Contents(torch.empty(0), contents.boundary, contents.group, contents.identity, contents.timeout)
        ctx.shape = x.shape
        return (
            x._shard().take(contents.data, contents.group.rank) if contents.is_materialized else contents.data.detach()
        )

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _wrap(grad, ctx.like, ctx.shape, "'")


def check_gradients(group: Group, call: str, grads: Mapping[int, Any]) -> None:
    """Each rank uses its own part of an upstream gradient, so all must hold the same one for each output.

    The caller must `verify` before it writes a gradient.
    """
    facts = {("gradient", f"of output {number}"): unbatched(x) for number, x in grads.items()}
    place = {("step", ""): f"the backward pass of call {call}", ("gradient", "reaches a set of outputs that"): [*grads]}
    Agreement(group, place | facts)


def from_local(
    local: Tensor, boundary: BoundaryShard, length: int, group: Group, identity: str, timeout: float
) -> ShardedTensor:
    return _FromLocal.apply(local, Contents(local, boundary, group, identity, timeout), length)


_local_of: Callable[[ShardedTensor], Tensor] = untraced(lambda x: _Stored.apply(x))


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, contents: Contents) -> ShardedTensor:
        shard = contents.boundary.shard(contents.boundary.length(x), contents.group.size)
        return _wrap(shard.take(x, contents.group.rank), contents, x.shape, "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad._full(is_requested=True) if isinstance(grad, ShardedTensor) else grad, None


@untraced
def shard(x: Tensor, dim: int, mesh: Any = None) -> ShardedTensor:
    """Keep only this rank's part of `x` along `dim`. Every rank passes the same, whole tensor."""
    if not isinstance(x, Tensor) or not -x.ndim <= dim < x.ndim:
        found = f"one of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"cp_compile.shard needs a tensor that has a dimension {dim}, but got {found}.")
    x, settings = full(x), options.resolve(options.parse({"mesh": mesh}))
    group, identity = find_group(settings.mesh)[0], ""
    if group.size > 1:
        group.watchdog.timeout = settings.timeout
        group.state.checksums.begin_call("shard", takes_shards=False)
        agreement = Agreement(group, {("step", ""): f"shard(x, {dim % x.ndim})", ("input", "of shard"): x}, x.device)
        agreement.finish()
        identity = str(agreement.number)
    return _Shard.apply(x, Contents(x, BoundaryShard(dim % x.ndim), group, identity, settings.gather_timeout))


def full(tree: Tree) -> Tree:
    """`tree` with a plain, full tensor for each `ShardedTensor`. Call it on every rank."""

    def gathered(x: LazyTensor) -> Tensor:
        if isinstance(x, ShardedTensor) and not torch.compiler.is_compiling():
            x._full(is_requested=True)
        return x.clone()

    return pytree.tree_map_only(LazyTensor, gathered, tree)
