"""``reduce_once``: leaves the sum of parameter gradients to the DDP or FSDP2 that averages them anyway.

A graph then gives each rank P times its own share, so that the mean over the group is the gradient.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile import collectives
from cp_compile import torch_internals as internals
from cp_compile.collectives import Group

Model = TypeVar("Model", bound=nn.Module)

#: For each parameter that a graph can be given: the ranks that average its gradient, and the DDP that does.
_averaged = WeakIdKeyDictionary()
#: FSDP2's records, which get such a parameter at their first all-gather, each with those ranks.
_awaited = WeakIdKeyDictionary()
_teams: set[frozenset[int]] = set()


def reduce_once(model: Model) -> Model:
    """Call it on a model that is wrapped in DDP or ``fully_shard``, over ranks that include each group's."""
    found = False
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            found, ranks = True, frozenset(dist.get_process_group_ranks(module.process_group))
            _teams.add(ranks)
            _averaged.update((x, (ranks, weakref.ref(module))) for x in internals.ddp_parameters(module))
        for record, ranks in internals.fsdp_parameters(module):
            found, _awaited[record] = True, ranks
            _teams.add(ranks)
    if not found:
        raise ValueError(
            "cp_compile.reduce_once found nothing that would average the gradients. "
            "Apply fully_shard first, or pass the DistributedDataParallel wrapper."
        )
    return model


def is_offered(group: Group) -> bool:
    """Whether graphs should leave their parameters' gradients to be averaged."""
    return any(group.ranks <= team for team in _teams)


def teams() -> int:
    """It changes whenever `is_offered` may."""
    return len(_teams)


def averaged(parameter: Tensor, group: Group) -> Tensor:
    """`parameter`, such that its gradient is averaged over the group: by its wrapper, or else by us."""
    if parameter not in _averaged:
        for record in list(_awaited):
            if (unsharded := internals.fsdp_unsharded(record)) is not None:
                _averaged[unsharded] = _awaited.pop(record), None
    ranks, ddp = _averaged.get(parameter, (frozenset(), None))
    # DDP does nothing for a call that goes round it, and a hook must see the real gradient.
    is_covered = group.ranks <= ranks and (ddp is None or (ddp() and ddp() is internals.active_ddp()))
    return parameter if is_covered and not internals.has_hooks(parameter) else _Average.apply(parameter, group)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        mean = grad / ctx.group.size
        local = internals.local_part(mean)
        local.copy_(collectives.all_reduce(ctx.group, [local], "sum")[0])
        return mean, None
