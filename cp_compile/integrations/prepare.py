"""``prepare``: makes a module, a trainer or an ``Accelerator`` context-parallel."""

import sys
from typing import Any

import torch

from cp_compile.integrations.modules import compile_in_place
from cp_compile.integrations.recipe import Recipe


def prepare[Target](target: Target, cp: int | None = None, **options: Any) -> Target:
    """Change `target` in place, and return it. Call it on every rank.

    Each `cp` neighbouring ranks, by default all, then act as one device. `options` are those of the backend,
    and ``mode``, ``dynamic`` and ``fullgraph``.
    """
    if isinstance(target, torch.nn.Module):
        compile_in_place(target, Recipe.of(cp, options))
    elif _is_instance(target, "transformers", "Trainer"):
        from cp_compile.integrations.trainer import prepare_trainer

        prepare_trainer(target, Recipe.of(cp, options).with_sharded_outputs())
    elif _is_instance(target, "accelerate", "Accelerator"):
        from cp_compile.integrations.accelerator import check_unused, prepare_accelerator

        check_unused(target)
        prepare_accelerator(target, Recipe.of(cp, options))
    else:
        raise TypeError(
            f"cp_compile.prepare takes an nn.Module, a Trainer or an Accelerator, not {type(target)}. "
            "For Lightning, pass strategy=cp_compile.LightningStrategy()."
        )
    return target


def _is_instance(x: Any, library: str, name: str) -> bool:
    """It imports no library that the program has not."""
    return library in sys.modules and isinstance(x, getattr(sys.modules[library], name))
