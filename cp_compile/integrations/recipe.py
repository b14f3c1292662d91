"""How ``prepare`` divides the world into groups of neighbouring ranks, and compiles for them."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.mesh import find_group
from cp_compile.comm.state import world_state
from cp_compile.options import Settings, resolve, split_options

_COMPILE_ARGUMENTS = ("mode", "dynamic", "fullgraph")


class Subgroups(dict[int, Any]):
    """This rank's process group of each size."""


@dataclass(frozen=True)
class Recipe:
    cp: int
    options: dict[str, Any]
    arguments: dict[str, Any]  # the others of ``torch.compile``
    outputs: str = "auto"  # unless the user sets another
    caches: str = "sharded"  # the same for the outputs of a prompt in ``generate``

    @staticmethod
    def of(cp: int | None, options: dict[str, Any]) -> Recipe:
        """Every rank must call it."""
        arguments = {name: x for name, x in options.items() if name in _COMPILE_ARGUMENTS}
        options = {name: x for name, x in options.items() if name not in arguments}
        if "mesh" in options:
            raise ValueError("cp_compile.prepare makes its own mesh. Pass cp, or give your mesh to torch.compile.")
        if "mode" in arguments:  # torch.compile takes either a mode or options
            options = torch._inductor.list_mode_options(arguments.pop("mode")) | options
        split_options(None, options)
        world = find_group(None)[0].size
        cp = world if cp is None else cp
        if isinstance(cp, bool) or not isinstance(cp, int) or cp < 1 or world % cp:
            raise ValueError(f"cp_compile.prepare: cp is {cp!r}, but must divide the number of ranks, {world}.")
        subgroups = world_state().part(Subgroups)
        if cp not in subgroups:
            subgroups[cp] = dist.group.WORLD if cp == world else dist.new_subgroups(cp)[0]
        return Recipe(cp, options | {"mesh": subgroups[cp]}, arguments, caches="sharded" if cp > 1 else "full")

    @property
    def groups(self) -> int:
        return dist.get_world_size() // self.cp if dist.is_initialized() else 1

    @property
    def group_index(self) -> int:
        return dist.get_rank() // self.cp if dist.is_initialized() else 0

    @property
    def settings(self) -> Settings:
        """As the user has them."""
        return resolve(split_options(None, self.options)[0])

    def with_sharded_outputs(self) -> Recipe:
        """For a library that makes every use of an output on all ranks.

        It generates between training steps, in batches of ever new sizes, so each rank decodes alone, with no compile.
        """
        return dataclasses.replace(self, outputs="sharded", caches="full")

    def without_cuda_graphs(self) -> Recipe:
        """For a call whose outputs must outlast the next one."""
        return dataclasses.replace(self, options=self.options | {"triton.cudagraphs": False})

    def compile(self, function: Callable[..., Any], outputs: str | None = None) -> Callable[..., Any]:
        options = {"outputs": outputs or self.outputs} if self.settings.outputs == "auto" else {}
        return torch.compile(function, backend="cp", options=self.options | options, **self.arguments)

    def once_per_group(self, gathered: Tensor) -> Tensor:
        """From the tensors of all ranks, joined along the first dimension, that of each group's first."""
        return gathered.unflatten(0, (self.groups, self.cp, len(gathered) // (self.groups * self.cp)))[:, 0].flatten(
            0, 1
        )

    def sum_over_groups(self, total: Tensor) -> Tensor:
        """From the sum over all ranks."""
        return total / self.cp if total.is_floating_point() else total // self.cp

    def adopt_generators(self, device: torch.device) -> None:
        """Give the ranks of group g the random state of rank g: what process g of a run without us would have."""
        if self.cp == 1:
            return
        generators: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
        for owner in dict.fromkeys([torch, torch if device.type == "cpu" else torch.get_device_module(device)]):
            generators.append((owner.get_rng_state, owner.set_rng_state))
        everyone = collectives.all_gather_object(find_group(None)[0], [read() for read, _ in generators])
        for (_, write), state in zip(generators, everyone[self.group_index]):
            write(state)
