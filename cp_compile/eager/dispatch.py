"""Runs one eager op on sharded tensors: by its rule, or else by its decomposition.

Each function here returns NotImplemented if the op needs the full tensors. All ranks decide that alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from cp_compile.comm import collectives
from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.group import Group
from cp_compile.compat.autograd import hook_once, in_backward
from cp_compile.compat.tensors import (
    FakeTensorMode,
    decompositions,
    is_composite,
    is_fake,
    like_on_fake_device,
    pytree,
    real_tensors,
    schema_of,
)
from cp_compile.eager.packed import run_packed
from cp_compile.eager.plans import EagerPlans, Plan
from cp_compile.eager.special_cases import SPECIAL_CASES
from cp_compile.errors import users_line
from cp_compile.ir.layout import Shard
from cp_compile.ir.placement import Partial, Placement
from cp_compile.passes.nodes import aten, packet, value
from cp_compile.runtime.activity import activity
from cp_compile.runtime.contents import Contents, Lineage, View, ViewContents
from cp_compile.runtime.sharded import (
    ShardedTensor,
    full,
    in_order_of,
    is_sharded,
    local_under,
    meet,
    plain,
    shard_like,
)
from cp_compile.runtime.warnings import warn_once

#: An op with no rule is reported if it gathers this much.
REPORTED_BYTES = 32 << 20
#: Views that read the storage, or set a flag that our wrapper lacks.
_NOT_VIEWED = (aten.as_strided, aten._reshape_alias, aten._conj, aten._neg_view)


def run_sharded(op: Any, args: Any, kwargs: Any) -> Any:
    if (result := run_packed(op, args, kwargs)) is not NotImplemented:
        return result
    tensors: list[Any] = []
    key = op, _describe(args, tensors), _describe(list(kwargs.values()), tensors), *kwargs
    lazy = [x for x in tensors if type(x) not in (Tensor, Parameter)]
    if op.namespace == "c10d" or not all(type(x) is ShardedTensor and not is_fake(x._contents.like) for x in lazy):
        return NotImplemented
    shards = [x for x in lazy if x._is_sharded()]
    if not shards:
        return _view_of_gathered(op, args, kwargs)
    contents, group = shards[0]._contents, shards[0]._contents.group
    if op is aten.clone.default and not kwargs and isinstance(contents, Contents) and (copied := contents.free_copy()):
        return ShardedTensor(copied, shards[0].shape, shards[0].stride())  # DDP clones every output
    if any(x._contents.group != group for x in shards[1:]) or any(x.layout != torch.strided for x in tensors):
        return NotImplemented
    if is_composite(op):  # inference mode leaves these to us
        return op.decompose(*args, **kwargs)
    if plan := group.part(EagerPlans).find(key, op, args, kwargs, group):
        run = _view if plan.is_view else _compute
        result = run(plan, tensors, args, kwargs)
    else:
        result = _without_plan(op, args, kwargs)
    if result is NotImplemented:
        _report_gather(op, [x._root() if op.is_view else x for x in shards])
    elif not op.is_view:
        _keep_gradients_plain(tensors)
    return result


def _describe(args: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...]:
    """All that a plan depends on. It also collects the tensors."""
    key: list[Any] = []
    for x in args:
        if isinstance(x, Tensor):
            tensors.append(x)
            geometry = (x.shape, x.stride(), x.storage_offset()) if x.layout == torch.strided else ()
            contents = x._contents if type(x) is ShardedTensor and x._is_sharded() else None
            key += geometry, x.dtype, x.device, contents and (contents.shard or contents.boundary)
        elif isinstance(x, list | tuple):
            key.append(_describe(x, tensors))
        else:
            key += type(x), repr(x) if isinstance(x, float) else x  # which tells -0.0 from 0.0
    return tuple(key)


def _compute(plan: Plan, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    sources, others = [], []
    for x in tensors:
        if type(x) is ShardedTensor and x._is_sharded():
            sources.append(x._contents)
        else:
            others.append(plain(x))
    like, lineage = sources[0], Lineage.after(plan.name, sources, others)
    operands = [_operand(*each, like.group) for each in zip(tensors, plan.strategy.operands, plan.are_ready)]
    if plan.reduces or plan.strategy.communicates:
        meet(like, lineage, like.timeout)
        lineage = lineage.compared()
        _keep_gradients_sharded(tensors)
    before, activity.work = activity.work, plan.work
    try:
        parts = plan.run(operands)
    finally:
        activity.work = before
    results: list[Any] = []
    for part, placement, fake in zip(parts, plan.strategy.results, plan.results):
        if part is not None and isinstance(placement, Shard):
            own = Lineage(hash((lineage.history, len(results))), lineage.operands)
            part = ShardedTensor(Contents.derived(like, part, placement, own), fake.shape, fake.stride())
        elif part is not None and isinstance(placement, Partial):
            part = _reduced(part, placement, fake, like.group)
        results.append(part)
    return type(value(plan.node))(results) if plan.is_list else results[0]


def _operand(x: Any, wanted: Placement, is_ready: bool, group: Group) -> Tensor:
    if not isinstance(wanted, Shard):
        return torch.zeros_like(plain(x)) if wanted and group.rank else plain(x)
    return x._contents.data if is_ready else local_under(x, wanted, group)


def _reduced(part: Tensor, placement: Partial, fake: Tensor, group: Group) -> Tensor:
    total = collectives.all_reduce(group, [part], placement.op)[0] if group.size > 1 else part
    return in_order_of(fake, total)


def _view(plan: Plan, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """Nothing may move, or a write through the view would be lost."""
    if plan.are_ready != [True] or plan.strategy.communicates or packet(plan.node) in _NOT_VIEWED:
        return NotImplemented
    (x,), op, views = tensors, plan.node.target, []
    base, on_full = x._alias(), _on_full(op, args, kwargs)
    on_local = _Latest(lambda local: plan.run([local]))
    for number, (placement, fake) in enumerate(zip(plan.strategy.results, plan.results)):
        name, of_full = hash((plan.name, number)), functools.partial(_result, on_full, number)
        if isinstance(placement, Shard):
            views.append(
                _wrap_view(base, View(name, of_full, functools.partial(_result, on_local, number), placement), fake)
            )
            continue
        assert isinstance(placement, Partial)
        contents = x._contents
        meet(contents, Lineage.after(name, [contents]), contents.timeout)
        _keep_gradients_sharded(tensors)
        views.append(_wrap_view(base, View(name, of_full, None, None), fake))
        views[-1]._contents.gathered = _reduced(on_local(contents.data)[number], placement, fake, contents.group)
    return views if plan.is_list else views[0]


def _view_of_gathered(op: Any, args: Any, kwargs: Any) -> Any:
    """A view of a view that has a full copy of its own. A plain one would take gathering all of their root."""
    x = args[0] if op.is_view else None
    if not (isinstance(x, ShardedTensor) and x._root()._is_sharded()) or op.overloadpacket in _NOT_VIEWED:
        return NotImplemented
    if is_composite(op):
        return op.decompose(*args, **kwargs)
    name, on_full = fingerprint(op), _on_full(op, args, kwargs)
    with real_tensors():
        fakes = op(like_on_fake_device(x, FakeTensorMode()), *args[1:], **kwargs)
    views = [
        _wrap_view(x._alias(), View(name, functools.partial(_result, on_full, number), None, None), fake)
        for number, fake in enumerate(pytree.tree_leaves(fakes))
    ]
    return views[0] if isinstance(fakes, Tensor) else views


def _on_full(op: Any, args: Any, kwargs: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    rest = args[1:]

    def run(x: Tensor) -> Sequence[Tensor]:
        results = op(x, *rest, **kwargs)
        return results if isinstance(results, list | tuple) else [results]

    return run


class _Latest:
    """A function of one tensor that remembers its last call, so that the results of a split share one."""

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._function = function
        self._last: tuple[Tensor | None, Sequence[Tensor]] = None, ()

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self._last[0] is not x:
            self._last = x, self._function(x)
        return self._last[1]


def _result(function: Callable[[Tensor], Sequence[Tensor]], number: int, x: Tensor) -> Tensor:
    return function(x)[number]


def _wrap_view(base: ShardedTensor, view: View, fake: Tensor) -> ShardedTensor:
    like = base._contents.like
    like = like if like.dtype == fake.dtype else like.new_empty(0, dtype=fake.dtype)
    contents = ViewContents(base, view, like)
    with base._own_mode():
        return ShardedTensor(contents, fake.shape, fake.stride(), fake.storage_offset())


def _without_plan(op: Any, args: Any, kwargs: Any) -> Any:
    if special := SPECIAL_CASES.get(op):
        return special(op, *args, **kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return NotImplemented
    if schema_of(op).is_mutable:
        return _write(op, args, kwargs)
    decomposition = decompositions().get(op)
    return decomposition(*args, **kwargs) if decomposition else NotImplemented


def _write(op: Any, args: Any, kwargs: Any) -> Any:
    """An in-place op is its functional twin, copied into the shard."""
    target, functional = args[0], _functional(op)
    if not (functional and is_sharded(target)) or 0 in target.stride():
        return NotImplemented
    root = target._root()
    contents: Any = root._contents
    if contents.has_gathered_view:
        return NotImplemented
    result = run_sharded(functional, args, kwargs)
    if not (isinstance(result, ShardedTensor) and result.shape == target.shape):
        return NotImplemented
    if not torch.can_cast(result.dtype, target.dtype):
        return NotImplemented
    new = result._local_under(target._shard(), contents.timeout)
    if contents.has_gathered_view or not root._is_sharded():  # computing the result took a gather
        return NotImplemented
    root._writable_data()
    target._contents.data.copy_(new)
    if not root.is_inference():
        torch.autograd.graph.increment_version(contents.data)  # a graph may have saved it since
    contents.lineage = Lineage.after(1, [target._contents, result._contents])
    return target


@functools.cache
def _functional(op: Any) -> Any:
    def signature(op: Any) -> list[Any]:
        return [(x.name, x.type) for x in schema_of(op).arguments]

    name = op.overloadpacket.__name__
    twins = getattr(aten, name[:-1], None) if op.namespace == "aten" and name.endswith("_") else None
    overloads = (getattr(twins, overload) for overload in (twins.overloads() if twins else ()))
    return next((x for x in overloads if signature(x) == signature(op)), None)


def _keep_gradients_plain(tensors: Sequence[Tensor]) -> None:
    """That of a plain operand would otherwise come back as a shard."""
    for x in tensors:
        if x.requires_grad and type(x) is not ShardedTensor and (torch.is_grad_enabled() or not in_backward()):
            hook_once(x, full)


def _keep_gradients_sharded(tensors: Sequence[Tensor]) -> None:
    """Behind a plain result, the backward pass would go on in full."""
    for x in tensors:
        if x.requires_grad and is_sharded(x) and torch.is_grad_enabled():
            hook_once(
                x, functools.partial(shard_like, Contents.derived(x._contents, torch.empty(0), x._shard(), Lineage()))
            )


def _report_gather(op: Any, shards: Sequence[ShardedTensor]) -> None:
    if any(x.numel() * x.element_size() >= REPORTED_BYTES and x._contents.group.size > 1 for x in shards):
        line = users_line()
        warn_once(f"{op} at {line} has no sharding rule along the sequence, so its input is gathered.", key=line)
