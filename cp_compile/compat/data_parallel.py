"""The records that DDP and FSDP2 keep of their parameters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping

active_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those whose gradients it averages."""
    return [x for x in ddp._module_parameters if x.requires_grad]


def _fsdp_groups(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
    groups = [] if state is None else getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return filter(None, groups)


def is_freed_after_forward(x: Tensor) -> bool:
    """Whether FSDP2 takes a parameter's memory away when its module returns."""
    groups = (group for module in list(_module_state_mapping) for group in _fsdp_groups(module))
    return any(fsdp_unsharded(p) is x for group in groups if group._reshard_after_forward for p in group.fsdp_params)


def fsdp_parameters(module: Any) -> Iterator[tuple[Any, frozenset[int]]]:
    """FSDP2's record of each parameter that `module` manages, with the ranks that average its gradient."""
    for group in _fsdp_groups(module):
        ranks = frozenset(group.mesh_info.mesh.mesh.flatten().tolist())
        yield from ((record, ranks) for record in group.fsdp_params)


def fsdp_unsharded(record: Any) -> Tensor | None:
    return getattr(record, "_unsharded_param", None)
