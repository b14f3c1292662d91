"""The tensor that a compiled graph returns in place of a whole activation."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from cp_compile import collectives, ops, options
from cp_compile import torch_internals as internals
from cp_compile.agreement import Agreement, meet_for_gather
from cp_compile.collectives import Group
from cp_compile.layout import Shard, Size, dim_order
from cp_compile.mesh import find_group
from cp_compile.passes.boundaries import Edge
from cp_compile.torch_internals import pytree

aten = torch.ops.aten
Tree = TypeVar("Tree")
_PATIENCE = 1800.0  # seconds that `full` waits; the ranks asked for it, so a late one is only slow


def _gather(local: Tensor, shard: list[int], group: str, identity: str, timeout: float) -> Tensor:
    if not group:
        return local.clone(memory_format=torch.contiguous_format)
    meet_for_gather(Group.named(group), identity, timeout)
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


class ShardedTensor(Tensor):
    """A tensor of the global shape, of which each rank stores its own tokens.

    A graph compiled with ``backend="cp"`` takes it as it is. Any other use gathers it, once, so every
    rank must make that use. After it has been viewed or written to, it is the gathered tensor.
    """

    _contents: Contents
    __torch_function__ = internals.no_torch_function

    @staticmethod
    def __new__(cls, contents: Contents, shape: Any, strides: Any = None) -> ShardedTensor:
        data = contents.data
        if strides is None:
            strides, step = [0] * data.ndim, 1
            for dim in reversed(dim_order(data)):
                strides[dim], step = step, step * shape[dim]
        self = internals.make_wrapper_subclass(cls, shape, strides, dtype=data.dtype, device=data.device)
        self._contents = contents
        return self

    def __init__(self, *_: Any) -> None:
        pass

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
            whole = _gather_op(contents.data, *place, timeout or contents.timeout)
            order = dim_order(self)
            whole = whole.permute(order).contiguous().permute([order.index(dim) for dim in range(self.ndim)])
            contents.gathered = None if internals.is_fake(whole) else whole
        return whole

    def _become_whole(self) -> None:
        contents = self._contents
        contents.data, contents.is_whole = self._whole(), True

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls):
            if op in (aten.detach.default, aten.alias.default) or (op is aten.view.default and _is_same_shape(*args)):
                return cls(first._contents, first.shape, first.stride())
            if op is aten.add.Tensor and internals.in_backward() and _are_alike(*args):  # gradients meet
                total = first._contents.data + args[1]._contents.data * kwargs.get("alpha", 1)
                return _wrap(total, first._contents, first.shape, "+")
            if torch.Tag.inplace_view in op.tags:  # the new shape is this tensor's alone, not its aliases'
                first._become_whole()
                first._contents = dataclasses.replace(
                    first._contents, data=op(first._stored.detach(), *args[1:], **kwargs)
                )
                return internals.return_and_correct_aliasing(op, args, kwargs, first)
        if op.namespace == "c10d":  # collectives write to their operands, though their schemas do not say so
            pytree.tree_map_only(cls, cls._become_whole, args)
        wholes = {id(x): x._whole() for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls)}
        plain_args, plain_kwargs = pytree.tree_map_only(cls, lambda x: wholes[id(x)], (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for formal, given in itertools.zip_longest(internals.schema(op).arguments, args):
            for x in pytree.tree_leaves(kwargs.get(formal.name, given)):
                if formal.alias_info and isinstance(x, cls):
                    result = x._was_aliased(wholes[id(x)], formal.alias_info.is_write, result)
        return result

    def _was_aliased(self, whole: Tensor, is_write: bool, result: Any) -> Any:
        contents = self._contents
        if not internals.is_fake(whole):
            self._become_whole()
        elif is_write and not contents.is_whole:  # a trace must leave its inputs' structure alone
            contents.data.copy_(self._shard().take(whole, contents.group.rank))
        return self if is_write and result is whole else result

    # Dynamo sees the stored tensor as an input. The metadata holds no length, so one graph serves all.

    @property
    def _stored(self) -> Tensor:
        return self._contents.data

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        contents = self._contents
        return ["_stored"], (contents.edge, contents.group, contents.is_whole)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, metadata: Any, shape: Any, strides: Any) -> ShardedTensor:
        edge, group, is_whole = metadata
        return ShardedTensor(Contents(tensors["_stored"], edge, group, "traced", _PATIENCE, is_whole), shape, strides)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.dtype, self.requires_grad))

    # These read the storage, which the wrapper lacks.

    def _plain(self) -> Tensor:
        return self._whole().detach().requires_grad_(self.requires_grad)

    def _shared(self) -> Tensor:
        self._become_whole()
        return self._plain()

    def numpy(self, *, force: bool = False) -> Any:
        return self._shared().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self._shared().__dlpack__(**kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        """It gathers nothing, so a log line or a debugger on one rank is safe."""
        group = self._contents.group
        return (
            f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, sharded_dim={self.sharded_dim}, "
            f"rank={group.rank} of {group.size})"
        )


def _is_same_shape(x: Tensor, shape: list[Size]) -> bool:
    return not internals.is_fake(x) and list(x.shape) == list(shape)


def _are_alike(a: ShardedTensor, b: Any) -> bool:
    if not isinstance(b, ShardedTensor) or a._contents.is_whole:
        return False
    return a.shape == b.shape and a.__tensor_flatten__() == b.__tensor_flatten__()


def _wrap(local: Tensor, like: Contents, shape: Any, suffix: str) -> ShardedTensor:
    # A local size that looked static on some ranks only would make the ranks recompile at different times.
    local = local.detach()
    internals.maybe_mark_dynamic(local, like.edge.dim)
    return ShardedTensor(Contents(local, like.edge, like.group, like.identity + suffix, like.timeout), shape)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, contents: Contents, length: int) -> ShardedTensor:
        ctx.shard = ops.edge_shard(*contents.edge, length, contents.group.size)
        ctx.place = contents.edge, contents.group, False
        ctx.set_materialize_grads(False)
        return _wrap(local, contents, ctx.shard.shape(local.shape, None), "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if isinstance(grad, ShardedTensor):
            if grad.__tensor_flatten__()[1] == ctx.place:
                return grad._stored, None, None
            grad = grad._whole()
        elif grad is not None:
            check_gradients(ctx.place[1], [grad])
        return None if grad is None else ctx.shard.take(grad, ctx.place[1].rank), None, None


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        contents = x._contents
        ctx.like = Contents(torch.empty(0), contents.edge, contents.group, contents.identity, contents.timeout)
        ctx.shape = x.shape
        return x._shard().take(contents.data, contents.group.rank) if contents.is_whole else contents.data.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _wrap(grad, ctx.like, ctx.shape, "'")


def check_gradients(group: Group, grads: list[Tensor]) -> None:
    """Each rank uses its own part of an upstream gradient, so all must hold the same one."""
    facts = {("step", ""): "a backward pass"} | {("gradient", f"of output {i}"): x for i, x in enumerate(grads)}
    Agreement(group, grads[0].device, facts)


def from_local(local: Tensor, edge: Edge, length: int, group: Group, identity: str, timeout: float) -> ShardedTensor:
    return _FromLocal.apply(local, Contents(local, edge, group, identity, timeout), length)


_local_of: Callable[[ShardedTensor], Tensor] = torch.compiler.disable(lambda x: _Stored.apply(x))


def as_whole(x: ShardedTensor) -> Tensor:
    """A plain view of all of `x`. Writing to it writes to `x`."""
    return x.expand(x.shape)


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, contents: Contents) -> ShardedTensor:
        shard = ops.edge_shard(*contents.edge, contents.edge.length(x), contents.group.size)
        return _wrap(shard.take(x, contents.group.rank), contents, x.shape, "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad._whole(_PATIENCE) if isinstance(grad, ShardedTensor) else grad, None


@torch.compiler.disable
def shard(x: Tensor, dim: int, mesh: Any = None) -> ShardedTensor:
    """Keep only this rank's part of `x` along `dim`. Every rank passes the same, whole tensor."""
    if not isinstance(x, Tensor) or not -x.ndim <= dim < x.ndim:
        found = f"one of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"cp_compile.shard needs a tensor that has a dimension {dim}, but got {found}.")
    x, settings = full(x), options.resolve(options.parse({"mesh": mesh}))
    group, identity = find_group(settings.mesh, x.device)[0], ""
    if group.size > 1:
        agreement = Agreement(group, x.device, {("step", ""): f"shard(x, {dim % x.ndim})", ("input", "of shard"): x})
        agreement.finish()
        identity = str(agreement.number)
    return _Shard.apply(x, Contents(x, Edge(dim % x.ndim), group, identity, settings.gather_timeout))


def full(tree: Tree) -> Tree:
    """`tree` with a plain, whole tensor for each `ShardedTensor`. Call it on every rank."""

    def gathered(x: ShardedTensor) -> Tensor:
        if not torch.compiler.is_compiling():
            x._whole(_PATIENCE)
        return x.clone()

    return pytree.tree_map_only(ShardedTensor, gathered, tree)
