"""``prepare``: makes a module, a pipeline, a trainer or an ``Accelerator`` context-parallel."""

import inspect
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
    elif _is_instance(target, "diffusers", "DiffusionPipeline"):
        _prepare_pipeline(target, Recipe.of(cp, options))
    elif _is_instance(target, "transformers", "Trainer"):
        from cp_compile.integrations.trainer import prepare_trainer

        prepare_trainer(target, Recipe.of(cp, options).with_sharded_outputs())
    elif _is_instance(target, "accelerate", "Accelerator"):
        from cp_compile.integrations.accelerator import check_unused, prepare_accelerator

        check_unused(target)
        prepare_accelerator(target, Recipe.of(cp, options))
    else:
        raise TypeError(
            f"cp_compile.prepare takes an nn.Module, a Trainer or an Accelerator, or a pipeline of diffusers, "
            f"not {type(target)}. "
            "For Lightning, pass strategy=cp_compile.LightningStrategy()."
        )
    return target


def _prepare_pipeline(pipeline: Any, recipe: Recipe) -> None:
    """Its denoisers, which take a time step. The encoders and the VAE run once, and on every rank."""
    modules = [x for x in pipeline.components.values() if isinstance(x, torch.nn.Module)]
    denoisers = [x for x in modules if any("timestep" in name for name in inspect.signature(x.forward).parameters)]
    if not denoisers:
        raise ValueError("cp_compile.prepare found no model with a timestep in this pipeline. Pass the model itself.")
    for denoiser in denoisers:
        compile_in_place(denoiser, recipe)


def _is_instance(x: Any, library: str, name: str) -> bool:
    """It imports no library that the program has not."""
    return library in sys.modules and isinstance(x, getattr(sys.modules[library], name))
