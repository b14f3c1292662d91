"""Keeps what the first trace of a graph finds on disk, beside Inductor's caches, so that a warm start skips it."""

import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from cp_compile.comm.agreement import fingerprint
from cp_compile.compat.inductor import cache_dir, is_caching, write_atomic
from cp_compile.compat.sizes import guards_hold, guards_on, hint
from cp_compile.compat.tensors import pytree
from cp_compile.ir.convention import BoundaryShard
from cp_compile.ir.regions import options_at
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, value
from cp_compile.passes.sharding.fallbacks import Fallback
from cp_compile.passes.sharding.rules.custom import EQUATIONS
from cp_compile.runtime.activity import Flops


def recall(job: Job, trace: Callable[[], None]) -> None:
    """Fill in `job` as `trace` would. The ranks compare the result, since some may have it from disk and others not."""
    is_cached = job.settings.compiler == "inductor" and is_caching() and not job.is_dry_run
    is_cached = is_cached and not any(map(_is_opaque, all_nodes(job.module)))
    _from_disk(job, trace) if is_cached else trace()
    job.program = fingerprint((job.program, [(number, x.dim) for number, x in sorted(job.sharded_outputs.items())]))


def _is_opaque(node: Node) -> bool:
    """Whether it calls the user's own Python, as under ``allow_in_graph``. The key would miss a change to that."""
    is_python = inspect.isfunction(node.target) or inspect.isclass(node.target)
    return is_python and not node.target.__module__.startswith(("torch.", "cp_compile."))


def _from_disk(job: Job, trace: Callable[[], None]) -> None:
    """A graph has a folder, with a file for each set of guards under which it has been traced."""
    folder = Path(cache_dir(), "cp_compile", _key(job))
    sizes = [x for x in job.inputs if isinstance(x, torch.SymInt)]
    for file in sorted(folder.glob("*.json")):
        found = json.loads(file.read_text())
        if guards_hold(found["guards"], list(map(hint, sizes))):
            guards_hold(found["guards"], sizes)  # which adds them to this compile's
            _restore(job, found)
            return
    trace()
    if all(isinstance(x.outer, int) for x in job.sharded_outputs.values()):
        guards = guards_on(sizes)
        write_atomic(str(folder / f"{fingerprint(guards)}.json"), json.dumps(_findings(job, guards)), make_dirs=True)


def _key(job: Job) -> str:
    def outline(x: Any) -> Any:
        return (x.shape, x.stride(), x.device.type, x.requires_grad) if isinstance(x, Tensor) else repr(x)

    nodes = [
        (list(map(outline, pytree.tree_leaves(value(x)))), x.meta.get("stack_trace"), options_at(x).get("strict"))
        for x in all_nodes(job.module)
    ]
    settings = job.group.rank, job.group.size, job.gathers_outputs, job.settings.memory_budget is None, EQUATIONS
    text = repr((job.program, nodes, settings, torch.__version__))
    return hashlib.sha256(text.encode()).hexdigest()


def _findings(job: Job, guards: str) -> dict[str, Any]:
    return {
        "guards": guards,
        "sharded_outputs": list(job.sharded_outputs.items()),
        "input_axes": list(job.input_axes.items()),
        "flops": job.flops and vars(job.flops),
        "fallbacks": job.fallbacks,
    }


def _restore(job: Job, found: dict[str, Any]) -> None:
    job.sharded_outputs = {number: BoundaryShard(*shard) for number, shard in found["sharded_outputs"]}
    job.input_axes = dict(found["input_axes"])
    job.flops = found["flops"] and Flops(**found["flops"])
    job.fallbacks = [Fallback(op, source, tuple(shape), *rest) for op, source, shape, *rest in found["fallbacks"]]
