"""A Lightning strategy: DDP over groups of ranks, each of which acts as one device."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from cp_compile.integrations.modules import compile_in_place, leave_sums_to_wrappers
from cp_compile.integrations.recipe import Recipe


class LightningStrategy(DDPStrategy):
    """`cp` and `options` are as for `cp_compile.prepare`. Other arguments go to ``DDPStrategy``."""

    def __init__(self, cp: int | None = None, options: dict[str, Any] | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cp, self._options = cp, options or {}

    def setup_environment(self) -> None:
        super().setup_environment()
        self._recipe = Recipe.of(self._cp, self._options).with_sharded_outputs()
        self._recipe.adopt_generators(self.root_device)

    def setup(self, trainer: Any) -> None:
        assert self.lightning_module is not None
        for module in (self.lightning_module, *_called_parts(self.lightning_module)):
            compile_in_place(module, self._recipe)
        super().setup(trainer)
        assert self.model is not None
        leave_sums_to_wrappers(self.model)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        cp = self._cp or self.world_size
        return {"num_replicas": self.world_size // cp, "rank": self.global_rank // cp}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        total = super().reduce(tensor, group, reduce_op)
        is_sum = reduce_op is None or str(getattr(reduce_op, "name", reduce_op)).lower() == "sum"
        is_counted_often = is_sum and isinstance(total, Tensor) and group in (None, dist.group.WORLD)
        return self._recipe.sum_over_groups(total) if is_counted_often else total

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every rank has a vote."""
        votes = int(super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self.world_size if all else votes > 0

    def process_dataloader(self, dataloader: Any) -> Any:
        """Lightning would seed its workers by rank."""
        if os.environ.get("PL_SEED_WORKERS") == "1" and getattr(dataloader, "worker_init_fn", True) is None:
            dataloader.worker_init_fn = functools.partial(pl_worker_init_function, rank=self._recipe.group_index)
        return super().process_dataloader(dataloader)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        gathered = super().all_gather(tensor, group, sync_grads)
        if group not in (None, dist.group.WORLD) or self.world_size == 1:
            return gathered
        return gathered[self.global_rank % self._recipe.cp :: self._recipe.cp]  # so that each rank gets its gradient


def _called_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The models that a step may call, outside the LightningModule's own ``forward``."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _called_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child
