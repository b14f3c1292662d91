"""Context parallelism as a ``torch.compile`` backend: ``torch.compile(model, backend="cp")``."""

from cp_compile.errors import FallbackError, RankMismatchError, ShardingWarning
from cp_compile.options import config
from cp_compile.sharded import ShardedTensor, full, shard

__all__ = ["FallbackError", "RankMismatchError", "ShardedTensor", "ShardingWarning", "config", "full", "shard"]
