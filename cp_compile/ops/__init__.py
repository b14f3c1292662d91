"""The custom ops that the passes put in a graph, other than attention."""

from cp_compile.ops.chunked import by_rows
from cp_compile.ops.communication import (
    COLLECTIVES,
    all_reduce,
    copy_after,
    finish_sum,
    gather,
    halo_index,
    pull,
    push,
    reshard,
    scan,
    start_sum,
    token_after,
)
from cp_compile.ops.markers import (
    from_local,
    pack_gradient,
    pack_rows,
    probe,
    sequence_axis,
    to_local,
    unpack_gradient,
    unpack_rows,
)
from cp_compile.ops.offload import OFFLOADS, RELOADS, finish_offload, finish_reload, start_offload, start_reload
from cp_compile.ops.random import uniform

__all__ = [
    "COLLECTIVES",
    "OFFLOADS",
    "RELOADS",
    "all_reduce",
    "by_rows",
    "copy_after",
    "finish_offload",
    "finish_reload",
    "finish_sum",
    "from_local",
    "gather",
    "halo_index",
    "pack_gradient",
    "pack_rows",
    "probe",
    "pull",
    "push",
    "reshard",
    "scan",
    "sequence_axis",
    "start_offload",
    "start_reload",
    "start_sum",
    "to_local",
    "token_after",
    "uniform",
    "unpack_gradient",
    "unpack_rows",
]
