"""Process groups, device meshes and pipelining."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile.compat.tensors import real_tensors

resolve_process_group: Callable[..., Any] = _resolve_process_group

#: The functional collectives that DTensor puts in a graph.
FUNCTIONAL_COLLECTIVES = [
    f"_c10d_functional::{name}"
    for name in ("wait_tensor", "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
]
PIPELINE_TRIAL = "_forward_metadata_inference"


def shares_only_this_rank(name: str, other: str) -> bool:
    """Whether two named process groups cross, as two dimensions of a mesh do."""
    a, b = (set(torch.distributed.get_process_group_ranks(resolve_process_group(x))) for x in (name, other))
    return len(a & b) == 1


#: For each mesh without names, a twin that has some. Making one starts process groups, so it happens once.
_named_meshes = WeakIdKeyDictionary()


def flatten_mesh(mesh: Any) -> Any:
    with real_tensors():
        if not mesh.mesh_dim_names and mesh not in _named_meshes:
            names = tuple(map(str, range(mesh.ndim)))
            _named_meshes[mesh] = type(mesh)(mesh.device_type, mesh.mesh, mesh_dim_names=names)
        return _named_meshes.get(mesh, mesh)._flatten()


def mesh_of(x: Any) -> Any:
    """A DTensor's mesh, which Dynamo may have put behind a stand-in."""
    return getattr(x.device_mesh, "real_obj", x.device_mesh)


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def concatenate_meshes(meshes: Sequence[Any]) -> Any:
    return type(meshes[0])._concatenate(list(meshes))


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(group: Any) -> float:
    """A process group's own, in seconds."""
    given = (getattr(backend, "options", None) for backend in _backends(group))
    return min((x._timeout for x in given if x), default=torch.distributed.default_pg_timeout).total_seconds()


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A process group that only its members need make, and that takes no name from the program's own."""
    dist = torch.distributed
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size, timedelta(0, seconds)))
    return group


def abort_group(group: Any) -> None:
    """Fail a process group's pending collectives. Gloo ignores ``abort``, but hangs up when a receive times out."""
    group.abort()
    for backend in _backends(group):
        for peer in range(group.size()) if backend.name() == "gloo" else ():
            with contextlib.suppress(RuntimeError):
                if peer != group.rank():
                    backend.recv([torch.empty(1, device="cpu")], peer, 2**31 - 1).wait(timedelta(milliseconds=1))


def collectives_started(name: str) -> int | None:
    """By this rank in the named process group, by any caller. None if it is no member."""
    with contextlib.suppress(RuntimeError, ValueError):
        return resolve_process_group(name)._get_sequence_number_for_group()
    return None


def awaited_collective(frame: Any) -> tuple[str, str] | None:
    """The function's name and the group's, if the frame is one of ``torch.distributed`` that waits for a collective."""
    if frame.f_globals is not vars(torch.distributed.distributed_c10d) or "async_op" not in frame.f_locals:
        return None
    group = frame.f_locals.get("group") or torch.distributed.group.WORLD
    return (frame.f_code.co_name, group.group_name) if group and "work" in frame.f_locals else None


def in_pipeline_trial() -> bool:
    """Whether ``torch.distributed.pipelining`` is calling a stage only to learn the shapes of its outputs."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != PIPELINE_TRIAL:
        frame = frame.f_back
    return bool(frame)
