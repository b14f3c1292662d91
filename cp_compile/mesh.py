"""From the ``mesh`` setting to a group of ranks."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_compile import torch_internals as internals
from cp_compile.collectives import Group


def find_group(mesh: Any, device: torch.device) -> tuple[Group, int]:
    """The group, and how many of its ranks share a node. With no mesh it is the world, started if need be."""
    if isinstance(mesh, DeviceMesh):  # nodes by ranks per node
        return Group.of(internals.flatten_mesh(mesh).get_group()), mesh.size(1)
    if mesh is None and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        with internals.real_tensors():
            dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = mesh or dist.group.WORLD
    if mesh is None or mesh.size() == 1:
        return Group(), 1
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    nodes = [rank // node_size for rank in dist.get_process_group_ranks(mesh)]
    return Group.of(mesh), nodes.count(nodes[0])
