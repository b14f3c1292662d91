"""Eager ops on sharded tensors, by the rules that the compiler uses."""

from cp_compile.eager.dispatch import run_sharded
from cp_compile.runtime.sharded import ShardedTensor

ShardedTensor._run_sharded = staticmethod(run_sharded)  # type: ignore[method-assign]
