"""The tensor that a compiled graph returns in place of a full activation."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from cp_compile import options
from cp_compile.comm import collectives
from cp_compile.comm.agreement import Agreement, verify
from cp_compile.comm.group import Group
from cp_compile.comm.mesh import find_group
from cp_compile.compat.autograd import in_backward, is_batched, unbatched
from cp_compile.compat.dynamo import maybe_mark_dynamic
from cp_compile.compat.tensors import is_fake, pytree
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.layout import Shard
from cp_compile.ir.sizes import dim_order, same
from cp_compile.ops.library import define
from cp_compile.runtime.contents import AnyContents, Contents, Lineage, ViewContents
from cp_compile.runtime.lazy import LazyTensor, full_view, untraced

aten = torch.ops.aten
_GATHERED_ALONE = (
    "used a sharded output as a full tensor, and not all ranks did the same. Call cp_compile.full(output) on every "
    "rank first, or set outputs='full'. If the other ranks are only slow, raise gather_timeout."
)


def _gather(
    local: Tensor, shape: list[int], shard: list[int], group: str, identity: str, timeout: float | None
) -> Tensor:
    if owner := getattr(local, "owner", None):  # another backend has traced a cache
        return owner()._full().clone(memory_format=torch.contiguous_format)
    if not group:
        return local.clone(memory_format=torch.contiguous_format)
    Group.named(group).watchdog.meet(identity, timeout, _GATHERED_ALONE)
    verify(Group.named(group))
    Group.named(group).state.checksums.end_chain()
    return collectives.gather(Group.named(group), local, Shard.decode(shard))


#: The result takes its `shape` from the wrapper. Dynamo gives `local` symbols of its own, which no graph is passed.
_gather_op = define(
    "gather_output(Tensor local, SymInt[] shape, SymInt[] shard, str group, str identity, float? timeout) -> Tensor",
    _gather,
    lambda local, shape, *_: local.new_empty(shape),
)


def _refuse(_: Tensor) -> Tensor:
    raise NotImplementedError(
        'cp_compile: only a graph compiled with backend="cp" can write to a sharded cache. Pass cp_compile.full(cache).'
    )


_refusal_op = define("refuse_write(Tensor handle) -> Tensor", _refuse, torch.empty_like)


def meet(contents: AnyContents, lineage: Lineage, timeout: float | None) -> None:
    """Before an eager op communicates: all ranks must be at it, with the same lineage."""
    group = contents.group
    if group.size > 1:
        if not in_backward():
            group.watchdog.meet(f"{contents.identity}/derived", timeout, _GATHERED_ALONE)
        Agreement(group, {("step", ""): "an op on a sharded tensor"} | lineage.facts())
        verify(group)


class ShardedTensor(LazyTensor):
    """A tensor of the global shape, of which each rank stores its own tokens.

    A graph compiled with ``backend="cp"`` takes it as it is, and eager ops keep it sharded where they have a rule.
    Any other use gathers it, once, so every rank must make that use.
    """

    _contents: AnyContents

    @property
    def local(self) -> Tensor:
        """This rank's part. Gradients flow through it as if the ranks' losses were added."""
        return _local_of(self, False)

    @property
    def positions(self) -> Tensor:
        """The index along `sharded_dim` of each entry of `local`."""
        return self._shard().positions(self._contents.group.rank, self.device)

    @property
    def sharded_dim(self) -> int:
        return self._contents.boundary.dim

    @property
    @untraced
    def _stored(self) -> Tensor:
        self._notice_writes()
        contents = self._contents
        if contents.is_cache and not (contents.is_materialized or self.requires_grad):
            return self._handle
        data = contents.stored
        if not contents.is_materialized:
            # A local size that looked static on some ranks only would make the ranks recompile at different times.
            maybe_mark_dynamic(data, contents.boundary.dim)
        return data

    @functools.cached_property
    def _handle(self) -> Tensor:
        """What Dynamo sees of a cache's shard. Guards on the shard itself would fail on some ranks and not others."""
        handle: Any = self._contents.like.new_empty([1] * self.ndim)
        handle.owner = weakref.ref(self)
        return handle

    @property
    def _nodes(self) -> Tensor:
        """Of one whose rows are packed."""
        return self._contents.nodes  # type: ignore[union-attr]

    def _shard(self) -> Shard:
        return self._contents.shard or self._shard_between_graphs()

    def _shard_between_graphs(self) -> Shard:
        boundary = self._contents.boundary
        return boundary.shard(boundary.length(self), self._contents.group.size)

    def _root(self) -> ShardedTensor:
        contents = self._contents
        return contents.base._root() if isinstance(contents, ViewContents) else self

    def _is_sharded(self) -> bool:
        """Whether reading all of it would take a gather."""
        contents = self._contents
        return not (contents.is_materialized or contents.is_whole) and contents.gathered is None

    def _local_under(self, shard: Shard, timeout: float | None = None) -> Tensor:
        """This rank's part under another placement. Every rank must ask for it."""
        contents, held = self._contents, self._shard()
        self._notice_writes()
        if not contents.is_materialized and held.stores_like(shard):
            return contents.data
        if not self._is_sharded():
            return shard.take(self._full(is_requested=timeout is None), contents.group.rank)
        meet(contents, contents.lineage, timeout)
        return collectives.reshard(contents.group, contents.data, held, shard)

    def _full(self, is_requested: bool = False) -> Tensor:
        """Where the gather `is_requested` by name, a rank that is late is only slow."""
        contents = self._contents
        if contents.is_materialized:
            return contents.data
        full_tensor = contents.gathered
        if full_tensor is None:
            timeout = None if is_requested else contents.timeout
            if contents.lineage.history:
                meet(contents, contents.lineage, timeout)
            place = self._shard().encode(), contents.group.name, contents.identity
            full_tensor = in_order_of(self, _gather_op(contents.data, self.shape, *place, timeout))
            if not is_fake(full_tensor):
                contents.gathered = full_tensor = full_tensor.detach()  # so that it keeps no base alive
        return full_tensor

    def _writable_data(self) -> Tensor:
        """Of one that is no view. The first call makes a copy, which no graph has saved and no other tensor shares."""
        contents: Any = self._contents
        if not contents.is_writable:
            with self._own_mode():
                own = torch.empty_permuted(contents.data.shape, dim_order(self), dtype=self.dtype, device=self.device)
            contents.data, contents.is_writable = own.copy_(contents.data), True
        return contents.data

    def _become(self, full_tensor: Tensor) -> None:
        old = self._contents
        self._contents = Contents(full_tensor, old.boundary, old.group, old.identity, old.timeout, is_materialized=True)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: type | None = None) -> Tensor | None:
        """AOTAutograd asks, when this is the gradient of a plain output."""
        return self._full(is_requested=True) if kind in (None, Tensor) and metadata is None else None

    def _write_back(self, full_tensor: Tensor) -> None:
        is_handle = all(same(size, 1) for size in self._stored.shape) and not same(self.numel(), 1)
        part = _refusal_op(self._stored) if is_handle else self._shard().take(full_tensor, self._contents.group.rank)
        self._stored.copy_(part)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._notice_writes()
        return self._contents.flatten()

    def _is_view(self) -> bool:
        """Dynamo would replay a view on a fake base, with a new symbol for each of its arguments."""
        return False

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> ShardedTensor:
        boundary, group, is_materialized, special = metadata
        contents = Contents(tensors["_stored"], boundary, group, "traced", None, is_materialized)
        return ShardedTensor(special[0](contents, tensors, *special[1:]) if special else contents, shape, strides)

    @untraced
    def __repr__(self) -> str:  # type: ignore[override]
        """It gathers nothing, so a log line or a debugger on one rank is safe."""
        group = self._contents.group
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, sharded_dim={self.sharded_dim}, "
            f"rank={group.rank} of {group.size})"
        )


def is_sharded(x: Any) -> TypeGuard[ShardedTensor]:
    return isinstance(x, ShardedTensor) and x._is_sharded()


def plain(x: Tensor) -> Tensor:
    """All of it, for an eager op that only reads it."""
    return x._full() if isinstance(x, ShardedTensor) else x


def local_under(x: Tensor, shard: Shard, group: Group) -> Tensor:
    """This rank's part of any operand of an eager op."""
    return x._local_under(shard, x._contents.timeout) if is_sharded(x) else shard.take(plain(x), group.rank)


def in_order_of(model: Tensor, x: Tensor) -> Tensor:
    """`x`, dense, with `model`'s order of dimensions in memory."""
    order = dim_order(model)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _wrap(local: Tensor, like: Contents, shape: Any, suffix: str) -> ShardedTensor:
    return ShardedTensor(dataclasses.replace(like, data=local.detach(), identity=like.identity + suffix), shape)


class Origin(NamedTuple):
    """Which output of a graph a shard is, and how it is sharded."""

    shard: Shard
    group: Group
    identity: str

    @staticmethod
    def of(x: ShardedTensor) -> Origin:
        return Origin(x._shard(), x._contents.group, x._contents.identity)

    def local_gradient(self, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedTensor):
            check_gradients(self.group, self.identity, {0: grad})
            return self.shard.take(grad, self.group.rank)
        if grad._contents.group != self.group or not grad._is_sharded():
            return self.local_gradient(grad._full())
        if grad._contents.lineage.history:
            meet(grad._contents, grad._contents.lineage, None)
        return grad._local_under(self.shard)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, contents: Contents, shard: Shard) -> ShardedTensor:
        ctx.origin = Origin(shard, contents.group, contents.identity)
        ctx.set_materialize_grads(False)
        return _wrap(local, contents, shard.shape(local.shape, None), "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return None if grad is None else ctx.origin.local_gradient(grad), None, None


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, is_for_graph: bool) -> Tensor:
        shard = x._shard_between_graphs() if is_for_graph else x._shard()
        ctx.like, ctx.shape = Contents.derived(x._contents, torch.empty(0), shard, Lineage()), x.shape
        local = x._local_under(shard, x._contents.timeout)
        return (in_order_of(x, local) if is_for_graph else local).detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _wrap(grad, ctx.like, ctx.shape, "'"), None


def check_gradients(group: Group, call: str, grads: Mapping[int, Any]) -> None:
    """Each rank uses its own part of an upstream gradient, so all must hold the same one for each output.

    The caller must `verify` before it writes a gradient.
    """
    facts = {("gradient", f"of output {number}"): unbatched(x) for number, x in grads.items()}
    place = {("step", ""): f"the backward pass of call {call}", ("gradient", "reaches a set of outputs that"): [*grads]}
    Agreement(group, place | facts)


def from_local(local: Tensor, contents: Contents, shard: Shard) -> ShardedTensor:
    return _FromLocal.apply(local, contents, shard)


_local_of: Callable[[ShardedTensor, bool], Tensor] = untraced(lambda *args: _Local.apply(*args))


def local_for_graph(x: ShardedTensor) -> Tensor:
    """This rank's part as graphs take it. If eager ops have left another layout, every rank must ask for it."""
    return _local_of(x, True)


def take_apart(x: ShardedTensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A plain tensor that stands for `x`, and a function from that, or from a copy of it, to a tensor like `x`."""
    contents = x._contents
    if not x._is_sharded():
        return full_view(x), lambda full_tensor: full_tensor
    shard = x._shard_between_graphs()
    like = Contents.derived(contents, torch.empty(0), shard, contents.lineage)
    return local_for_graph(x), lambda part: from_local(part, like, shard)


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, contents: Contents) -> ShardedTensor:
        shard = contents.shard or contents.boundary.shard(contents.boundary.length(x), contents.group.size)
        return _wrap(shard.take(x, contents.group.rank), contents, x.shape, "")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad._full(is_requested=True) if isinstance(grad, ShardedTensor) else grad, None


def shard_like(like: Contents, x: Tensor | None) -> Tensor | None:
    """A plain `x` as a shard. The ranks compare it when they next communicate."""
    if type(x) is not Tensor or is_batched(x):
        return x
    return _Shard.apply(x, dataclasses.replace(like, lineage=Lineage.after(1, [], [x])))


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


def full[Tree](tree: Tree) -> Tree:
    """`tree` with a plain, full tensor for each `ShardedTensor`. Call it on every rank."""

    def gathered(x: LazyTensor) -> Tensor:
        if isinstance(x, ShardedTensor) and not torch.compiler.is_compiling():
            x._full(is_requested=True)
        return x.clone()

    return pytree.tree_map_only(LazyTensor, gathered, tree)
