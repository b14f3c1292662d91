"""What the backend costs beside the model's own work: checks and plans, eager ops, and compiling.

torchrun --standalone --nproc-per-node 2 benchmarks/overheads.py
"""

import collections
import functools
import os
import statistics
import tempfile
import time
import timeit
from unittest import mock

import harness
import recipes
import torch
import torch.distributed as dist
from harness import Table, seconds, timed
from torch._dynamo.utils import counters

import cp_compile
from cp_compile.attention import digest
from cp_compile.attention.plan import Plans
from cp_compile.comm.group import Group
from cp_compile.comm.state import GroupState
from cp_compile.runtime import sharded
from cp_compile.runtime.call import CompiledGraph


def step(device, lengths):
    """Every step makes its plan afresh, as it does when each batch has other documents."""
    table = Table("overheads", "mask", "tokens", "step", "checks and wrappers", "planning", "share")
    spent, model, running = collections.Counter(), recipes.llama(device), ["model"]

    def clocked(name, function):
        """Time within another clocked function counts for the inner one alone."""

        def run(*args):
            running.append(name)
            begin, result = time.perf_counter(), function(*args)
            elapsed = time.perf_counter() - begin
            spent[running.pop()] += elapsed
            spent[running[-1]] -= elapsed
            return result

        return run

    call = CompiledGraph.__call__

    def clocked_call(self, *args):
        with mock.patch.object(self, "compiled", clocked("model", self.compiled)):
            return clocked("checks", call)(self, *args)

    with (
        mock.patch.object(CompiledGraph, "__call__", torch.compiler.disable(clocked_call)),
        mock.patch.object(sharded, "check_gradients", clocked("checks", sharded.check_gradients)),
        mock.patch.object(GroupState, "settle", clocked("checks", GroupState.settle)),
        mock.patch.object(digest, "_read", clocked("plans", digest._read)),
        mock.patch.object(Plans, "find", clocked("plans", Plans.find)),
    ):
        ours = recipes.ours(model)
        for length in lengths:
            for mask in ("causal", "documents"):
                inputs, samples = recipes.batch(length, device, mask == "documents"), []
                for _ in range(14):
                    spent.clear()
                    Group.of(dist.group.WORLD).part(Plans)._recent.clear()
                    samples.append((timed(functools.partial(ours, *inputs))[1], spent["checks"], spent["plans"]))
                whole, *parts = map(statistics.median, zip(*samples[1:]))
                table.row(mask, length, *map(seconds, (whole, *parts)), f"{sum(parts) / whole:.1%}")
    table.finish()


def compiling(device, lengths):
    """The first step, less a later one. Each rank compiles both in turn, with an empty cache of its own."""
    table = Table("compiling", "layers", "cache", "Inductor", "ours", "ratio", "our graphs found in the cache")
    inputs = recipes.batch(lengths[0], device)

    def compile_once(backend, layers, folder):
        torch.compiler.reset()
        counters.clear()
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=f"{folder}/{backend}{layers}"):
            torch._inductor.utils.clear_caches()
            step = recipes.whole_batch(torch.compile(recipes.llama(device, layers, 8192), backend=backend))
            (result, first), (_, later) = (timed(functools.partial(step, *inputs)) for _ in range(2))
        return result, first - later, counters["inductor"]

    with tempfile.TemporaryDirectory() as folder:
        compile_once("cp", 1, folder)  # imports, and probes of the C++ compiler
        for cache in ("cold", "warm"):
            (expected, theirs, _), (found, ours, counts) = (compile_once(x, 32, folder) for x in ("inductor", "cp"))
            harness.assert_same(found, expected)
            hits, misses = counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]
            table.row(32, cache, seconds(theirs), seconds(ours), f"{ours / theirs:.2f}", f"{hits} of {hits + misses}")
    table.finish()


def eager_ops(device, lengths):
    """On tensors so small that the op's own work does not count. A plan is made at the first call of each size."""
    table = Table("eager", "op", "on a plain tensor", "on a shard", "at a new length")
    weight = torch.randn(8, 8, device=device)
    ops = {
        "`x * 2`": lambda x: x * 2,
        "`x + x`": lambda x: x + x,
        "`x.double()`": lambda x: x.double(),
        "`x.softmax(-1)`": lambda x: x.softmax(-1),
        "`x[:-1]`": lambda x: x[:-1],
        "`x @ weight`": lambda x: x @ weight,
        "`x.sum()`, which communicates": lambda x: x.sum(),
    }

    def microseconds(op, x, calls, repeats):
        return f"{1e6 * min(timeit.repeat(lambda: op(x), number=calls, repeat=repeats)) / calls:.0f} us"

    plain, fresh = (torch.randn(lengths[0] + extra, 8, device=device) for extra in (0, 1))
    for name, op in ops.items():
        steady = [microseconds(op, x, 200, 5) for x in (plain, cp_compile.shard(plain, 0))]
        table.row(name, *steady, microseconds(op, cp_compile.shard(fresh, 0), 1, 1))
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"step": (step, [4096]), "eager": (eager_ops, [32]), "compiling": (compiling, [512])})
