"""From the ``mesh`` setting to a group of ranks."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from cp_compile.comm.group import Group
from cp_compile.compat.distributed import flatten_mesh
from cp_compile.compat.tensors import real_tensors


def _backends() -> str:
    """For the CPU and for the accelerator, whichever the first graph runs on."""
    devices = filter(None, (torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)))
    known = dist.Backend.default_device_backend_map
    return ",".join(f"{x.type}:{known[x.type]}" for x in devices if dist.is_backend_available(known.get(x.type, "")))


def find_group(mesh: Any) -> tuple[Group, int]:
    """The group, and how many of its ranks share a node. With no mesh it is the world, started if need be."""
    if isinstance(mesh, DeviceMesh):  # nodes by ranks per node
        return Group.of(flatten_mesh(mesh).get_group()), mesh.size(-1)
    if mesh is None and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        with real_tensors():
            dist.init_process_group(_backends())
    mesh = mesh or dist.group.WORLD
    if mesh is None or mesh.size() == 1:
        return Group(), 1
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    nodes = [rank // node_size for rank in dist.get_process_group_ranks(mesh)]
    return Group.of(mesh), nodes.count(nodes[0])
