"""Context parallelism as a ``torch.compile`` backend: ``torch.compile(model, backend="cp")``."""

from cp_compile.decorator import context_parallel
from cp_compile.errors import FallbackError, RankMismatchError, ShardingWarning
from cp_compile.options import config
from cp_compile.passes.custom_rules import register_rule
from cp_compile.report import Explanation
from cp_compile.sharded import ShardedTensor, full, shard
from cp_compile.survey import explain

__all__ = [
    "Explanation",
    "FallbackError",
    "RankMismatchError",
    "ShardedTensor",
    "ShardingWarning",
    "config",
    "context_parallel",
    "explain",
    "full",
    "register_rule",
    "shard",
]
