"""Context parallelism as a ``torch.compile`` backend: ``torch.compile(model, backend="cp")``."""

from cp_compile import eager  # noqa: F401  (it gives ShardedTensor its ops)
from cp_compile.decorator import context_parallel
from cp_compile.errors import FallbackError, MemoryBudgetError, RankFailureError, RankMismatchError, ShardingWarning
from cp_compile.explain.dry_run import explain
from cp_compile.explain.meter import Measurement, measure
from cp_compile.explain.report import Explanation
from cp_compile.integrations.averaging import reduce_once
from cp_compile.integrations.libraries.user_kernels import register_rule
from cp_compile.integrations.meshes import join_meshes, sampler
from cp_compile.integrations.prepare import prepare
from cp_compile.options import config
from cp_compile.runtime.sharded import ShardedTensor, full, shard

__all__ = [
    "Explanation",
    "FallbackError",
    "Measurement",
    "MemoryBudgetError",
    "RankFailureError",
    "RankMismatchError",
    "ShardedTensor",
    "ShardingWarning",
    "config",
    "context_parallel",
    "explain",
    "full",
    "join_meshes",
    "measure",
    "prepare",
    "reduce_once",
    "register_rule",
    "sampler",
    "shard",
]


def __getattr__(name: str) -> type:
    """``LightningStrategy`` imports Lightning, so it waits until it is asked for."""
    if name != "LightningStrategy":
        raise AttributeError(f"module 'cp_compile' has no attribute {name!r}")
    from cp_compile.integrations.lightning import LightningStrategy

    return LightningStrategy
