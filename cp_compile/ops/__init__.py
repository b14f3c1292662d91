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
from cp_compile.ops.markers import from_local, probe, sequence_axis, to_local
from cp_compile.ops.random import uniform

__all__ = [
    "COLLECTIVES",
    "all_reduce",
    "by_rows",
    "copy_after",
    "finish_sum",
    "from_local",
    "gather",
    "halo_index",
    "probe",
    "pull",
    "push",
    "reshard",
    "scan",
    "sequence_axis",
    "start_sum",
    "to_local",
    "token_after",
    "uniform",
]
