"""An ``Accelerator`` for which each context-parallel group is one process."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import operations
from torch import nn

from cp_compile.integrations.modules import compile_in_place, leave_sums_to_wrappers
from cp_compile.integrations.recipe import Recipe


class ContextParallelAccelerator(Accelerator):
    """It deals batches, steps schedulers and gathers by group. There is still one main process."""

    recipe: Recipe

    @property
    def num_processes(self) -> int:
        return self.recipe.groups

    @property
    def process_index(self) -> int:
        return self.recipe.group_index

    @property
    def is_last_process(self) -> bool:
        return bool(self.state.is_last_process)

    @contextlib.contextmanager
    def by_group(self) -> Iterator[None]:
        """Within it, accelerate's functions that know no accelerator count each group once too."""
        gather, recipe = getattr(operations._gpu_gather, "original", operations._gpu_gather), self.recipe

        def gather_tensors(tensors: Any) -> Any:
            return operations.recursively_apply(recipe.once_per_group, gather(tensors))

        def gather_objects(objects: Any) -> list[Any]:
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, objects if dist.get_rank() % recipe.cp == 0 else [])
            return [x for each in everyone for x in each]

        vars(gather_tensors)["original"] = gather
        with (
            mock.patch.multiple(operations, _gpu_gather=gather_tensors, _gpu_gather_object=gather_objects),
            mock.patch.object(accelerate.scheduler, "AcceleratorState", lambda: self),
        ):
            yield

    def gather(self, tensor: Any) -> Any:
        with self.by_group():
            return super().gather(tensor)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        with self.by_group():
            return super().gather_for_metrics(*args, **kwargs)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        total = super().reduce(tensor, reduction, scale)
        is_sum = reduction not in ("mean", "max")
        return operations.recursively_apply(self.recipe.sum_over_groups, total) if is_sum else total

    def check_trigger(self) -> bool:
        """Any one rank may have set it."""
        with mock.patch.object(self, "reduce", super().reduce):
            return bool(super().check_trigger())

    def _prepare_device_mesh(self) -> None:
        """Given a mesh, data loaders would count its ranks."""

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        return PartialState.split_between_processes(self, inputs, apply_padding)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in (x for x in args if isinstance(x, nn.Module)):
            compile_in_place(model, self.recipe)
        prepared = super().prepare(*args, **kwargs)
        for model in (x for x in (prepared if len(args) > 1 else [prepared]) if isinstance(x, nn.Module)):
            leave_sums_to_wrappers(model)
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        compile_in_place(model, self.recipe)
        model = super().prepare_model(model, *args, **kwargs)
        leave_sums_to_wrappers(model)
        return model

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:
            prepared.step = self.by_group()(prepared.step)
        return prepared


def prepare_accelerator(accelerator: Any, recipe: Recipe) -> None:
    if (
        accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA")
        or accelerator.state.dynamo_plugin.backend != "NO"
    ):
        raise ValueError(
            "cp_compile.prepare works with DDP and FSDP2, and compiles the model itself. "
            "Turn off DeepSpeed, Megatron and torch_compile."
        )
    if accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2:
        raise ValueError("cp_compile.prepare needs version 2 of FSDP. Set fsdp_version=2.")
    if (config := accelerator.parallelism_config) and config.non_data_parallel_size > 1:
        raise ValueError("cp_compile.prepare divides the ranks itself. Leave tp_size, cp_size and sp_size at 1.")
    if isinstance(accelerator, ContextParallelAccelerator):
        raise ValueError(
            "cp_compile.prepare has been called on this accelerator, or on its trainer, before. Call it once."
        )
    accelerator.__class__ = type(type(accelerator).__name__, (ContextParallelAccelerator, type(accelerator)), {})
    accelerator.recipe = recipe
    accelerator.dataloader_config.dispatch_batches = False  # rank 0 would deal them to ranks, not to groups
    recipe.adopt_generators(accelerator.device)


def check_unused(accelerator: Any) -> None:
    if accelerator._models or accelerator._dataloaders or accelerator._schedulers:
        raise ValueError("Call cp_compile.prepare(accelerator) before accelerator.prepare.")
