"""The device meshes and samplers that data parallelism needs beside context parallelism."""

import itertools
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from cp_compile import options
from cp_compile.compat.distributed import concatenate_meshes, flatten_mesh, root_mesh


def join_meshes(*meshes: DeviceMesh, replicate: DeviceMesh | None = None) -> DeviceMesh:
    """The mesh for ``fully_shard``: one dimension over the ranks that `meshes` span. Call it on every rank.

    With `replicate`, that mesh is a first dimension, for HSDP.
    """
    parts = [*([] if replicate is None else [replicate]), *meshes]
    if not meshes or not all(isinstance(x, DeviceMesh) and x.mesh_dim_names for x in parts):
        raise ValueError(
            'cp_compile.join_meshes takes slices of a DeviceMesh with named dimensions, such as mesh["dp"], mesh["cp"].'
        )
    for a, b in itertools.combinations(parts, 2):
        if root_mesh(a) != root_mesh(b):
            raise ValueError(
                f"cp_compile.join_meshes: {a.mesh_dim_names} and {b.mesh_dim_names} come from different root meshes. "
                "Call init_device_mesh once, with all dimensions, and slice that mesh."
            )
        shared = set(a.mesh.flatten().tolist()) & set(b.mesh.flatten().tolist())
        if len(shared) > 1:
            raise ValueError(
                f"cp_compile.join_meshes: {a.mesh_dim_names} and {b.mesh_dim_names} overlap: both hold the ranks "
                f"{sorted(shared)}. Pass each dimension once."
            )
    # In the root's order, since a process group numbers its ranks in rising order.
    ordered = sorted(meshes, key=lambda mesh: -int(mesh.mesh.max() - mesh.mesh.min()))
    joined = flatten_mesh(concatenate_meshes(ordered))
    return joined if replicate is None else concatenate_meshes([flatten_mesh(replicate), joined])


def sampler(dataset: Dataset[Any], mesh: Any = None, **arguments: Any) -> DistributedSampler[Any]:
    """A ``DistributedSampler`` that gives the ranks of `mesh` the same samples, and other groups other ones.

    Call it on every rank. `mesh` defaults to the setting, and `arguments` go to the sampler.
    """
    mesh = options.resolve(options.parse({"mesh": mesh})).mesh
    if mesh is None:
        return DistributedSampler(dataset, 1, 0, **arguments)
    ranks = mesh.mesh.flatten().tolist() if isinstance(mesh, DeviceMesh) else dist.get_process_group_ranks(mesh)
    leaders: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(leaders, min(ranks))
    groups = sorted(set(leaders))
    return DistributedSampler(dataset, len(groups), groups.index(min(ranks)), **arguments)
