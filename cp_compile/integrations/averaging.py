"""``reduce_once``: leaves the sum of parameter gradients to the DDP or FSDP2 that averages them anyway.

A graph then gives each rank P times its own share, so that the mean over the group is the gradient.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile.comm import collectives
from cp_compile.comm.group import Group
from cp_compile.comm.state import world_state
from cp_compile.compat.autograd import accumulates_all_gradients, backward_task
from cp_compile.compat.data_parallel import active_ddp, ddp_parameters, fsdp_parameters, fsdp_unsharded
from cp_compile.compat.tensors import local_part


class Wrappers:
    """Those that `reduce_once` has been told of."""

    def __init__(self) -> None:
        #: The wrapper of each parameter that a graph can be given.
        self.by_parameter = WeakIdKeyDictionary()
        #: The same for FSDP2's records, which get such a parameter at their first all-gather.
        self.by_record = WeakIdKeyDictionary()
        #: The sets of ranks over which they average.
        self.teams: set[frozenset[int]] = set()


def wrappers() -> Wrappers:
    return world_state().part(Wrappers)


class _Wrapper:
    """FSDP2, which averages over `ranks` in every backward pass, or later."""

    def __init__(self, ranks: frozenset[int]) -> None:
        self.ranks = ranks
        wrappers().teams.add(ranks)

    def note_forward(self) -> bool:
        """Whether this call goes through the wrapper."""
        return True

    def note_backward(self) -> bool:
        """Whether the wrapper will average what this pass gives."""
        return accumulates_all_gradients()


class _DDP(_Wrapper):
    """A forward pass that syncs arms it for one backward pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(frozenset(dist.get_process_group_ranks(ddp.process_group)))
        self._ddp, self._syncs = weakref.ref(ddp), False
        self._spent_on: int | None = None

    def note_forward(self) -> bool:
        if (ddp := self._ddp()) is None or ddp is not active_ddp():
            return False
        self._syncs, self._spent_on = ddp.require_backward_grad_sync, None
        return True

    def note_backward(self) -> bool:
        if self._spent_on is None:
            self._spent_on = backward_task()
        return super().note_backward() and (not self._syncs or self._spent_on == backward_task())


def reduce_once[Model: nn.Module](model: Model) -> Model:
    """Call it on a model that is wrapped in DDP or ``fully_shard``, over ranks that include each group's."""
    found, wrapper_over = False, functools.cache(_Wrapper)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            found, wrapper = True, _DDP(module)
            wrappers().by_parameter.update((x, wrapper) for x in ddp_parameters(module))
        for record, ranks in fsdp_parameters(module):
            found = True
            wrappers().by_record[record] = wrapper_over(ranks)
    if not found:
        raise ValueError(
            "cp_compile.reduce_once found nothing that would average the gradients. "
            "Apply fully_shard first, or pass the DistributedDataParallel wrapper."
        )
    return model


def is_offered(group: Group) -> bool:
    """Whether graphs should leave their parameters' gradients to be averaged."""
    return any(group.ranks <= team for team in wrappers().teams)


def teams() -> int:
    """It changes whenever `is_offered` may."""
    return len(wrappers().teams)


def averaged(parameters: Sequence[Tensor], group: Group, has_hooks: Callable[[], bool]) -> Sequence[Tensor]:
    """`parameters`, such that their gradients are averaged over the group: by their wrappers, or else by us.

    `has_hooks` says whether one has a hook on any rank. A hook must see the real gradient.
    """
    known = wrappers()
    if any(x not in known.by_parameter for x in parameters):
        for record in list(known.by_record):
            if (unsharded := fsdp_unsharded(record)) is not None:
                known.by_parameter[unsharded] = known.by_record.pop(record)
    owners = [known.by_parameter.get(x) for x in parameters]
    in_use = {x for x in set(owners) if x and group.ranks <= x.ranks and x.note_forward()}

    def left_to_us() -> list[bool]:
        reliable = set() if has_hooks() else {x for x in in_use if x.note_backward()}
        return [x not in reliable for x in owners]

    return _Average.apply(group, left_to_us, *parameters)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, left_to_us: Callable[[], list[bool]], *parameters: Tensor) -> Any:
        ctx.group, ctx.left_to_us = group, left_to_us
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in parameters)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        means = list(grads)
        for number, (grad, is_ours) in enumerate(zip(grads, ctx.left_to_us())):
            if is_ours and grad is not None:
                means[number] = grad / ctx.group.size
                local = local_part(means[number])
                local.copy_(collectives.all_reduce(ctx.group, [local], "sum")[0])
        return None, None, *means
