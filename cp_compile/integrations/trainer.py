"""A transformers or TRL trainer for which each context-parallel group is one process."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn

from cp_compile.integrations.accelerator import prepare_accelerator
from cp_compile.integrations.fused_head import shard_fused_head
from cp_compile.integrations.modules import compile_in_place
from cp_compile.integrations.recipe import Recipe

#: The methods that do the trainer's work.
_LOOPS = ("train", "evaluate", "predict")
#: Those that read the number of processes from the arguments, where the others ask the accelerator.
_SIZING = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "get_total_train_batch_size")


def prepare_trainer(trainer: Any, recipe: Recipe) -> None:
    accelerator, args = trainer.accelerator, trainer.args
    prepare_accelerator(accelerator, recipe)
    _resize_generation_batch(args, recipe)
    for model in _models(trainer):
        compile_in_place(model, recipe)
    for name in _LOOPS:
        setattr(trainer, name, accelerator.by_group()(getattr(trainer, name)))
    for name in _SIZING:
        setattr(trainer, name, _seeing_groups(args, accelerator)(getattr(trainer, name)))
    count = trainer.floating_point_ops  # which is summed over all ranks
    trainer.floating_point_ops = lambda inputs: count(inputs) / recipe.cp
    if "trl" in sys.modules:
        shard_fused_head()


@contextlib.contextmanager
def _seeing_groups(args: Any, accelerator: Any) -> Iterator[None]:
    with mock.patch.object(args, "distributed_state", accelerator):
        yield


def _models(trainer: Any) -> list[nn.Module]:
    """The one that trains, and any reference, teacher and reward models."""
    held = (x for attribute in vars(trainer).values() for x in (attribute if type(attribute) is list else [attribute]))
    return [x for x in held if isinstance(x, nn.Module) and next(x.parameters(), None) is not None]


def _resize_generation_batch(args: Any, recipe: Recipe) -> None:
    """TRL's online trainers have worked it out for as many processes as there are ranks."""
    if not getattr(args, "generation_batch_size", None):
        return
    if getattr(args, "use_vllm", False):
        raise ValueError("cp_compile.prepare: vLLM would generate for each rank apart. Set use_vllm=False.")
    args.generation_batch_size = args.per_device_train_batch_size * recipe.groups * args.steps_per_generation
    rollouts = getattr(args, "num_generations", 1)
    batches = [("train", args.generation_batch_size, rollouts)]
    if args.do_eval and args.eval_strategy != "no":
        size = args.per_device_eval_batch_size * recipe.groups
        batches.append(("eval", size, getattr(args, "num_generations_eval", None) or rollouts))
    for mode, size, count in batches:
        if size % count:
            raise ValueError(
                f"cp_compile.prepare: {recipe.groups} groups generate {size} completions at a time, which "
                f"num_generations={count} must divide. Raise per_device_{mode}_batch_size."
            )
