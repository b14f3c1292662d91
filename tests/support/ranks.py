"""A pool of real processes that talk over loopback. Tests run functions on its first few ranks."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import like_nccl
import torch
import torch.distributed as dist
from torch._inductor.lowering import lowerings
from torch.utils._pytree import tree_leaves

import cp_compile
from cp_compile.comm.state import process_state, state_of
from cp_compile.compat.inductor import select_decomp_table
from cp_compile.compat.sizes import hint
from cp_compile.integrations.averaging import wrappers
from cp_compile.ops import to_local
from cp_compile.passes import pipeline
from cp_compile.passes.nodes import is_tensor, value
from cp_compile.passes.sharding.rules import rule_for
from cp_compile.passes.sharding.verify import collective_sequence
from cp_compile.runtime.budget import Ledger
from cp_compile.runtime.provenance import provenance
from cp_compile.runtime.warnings import Warned

_groups = {}
_PRELOADED = ["cp_compile.backend", "transformers.models.llama.modeling_llama", "torch._dynamo.trace_rules"]
_PRELOADED += ["transformers.trainer", "torch.distributed.checkpoint.state_dict", "torch._inductor.fx_passes.post_grad"]


def group(name="current"):
    """The process group of the ranks that run the current function, or another made when the pool started."""
    return _groups[name]


@contextlib.contextmanager
def noting_collectives():
    """The collectives of each graph that this rank partitions, under a key that says what graph it was given."""
    found, run = {}, pipeline.run_after_autograd

    def noted(graph, job, until=None):
        calls = [node for node in graph.nodes if is_tensor(node) and node.op == "call_function"]
        given = {node.target for node in graph.nodes}
        ops = tuple((str(node.target), value(node).dtype) for node in calls)
        seeds = [node for node in graph.nodes if rule_for(node).seed and node.target is not to_local]
        shapes = tuple(tuple(map(hint, tree_leaves(value(node))[0].shape)) for node in seeds)
        specs = tuple(x for node in seeds for x in node.args if isinstance(x, str))
        run(graph, job, until)
        stray = ({node.target for node in graph.nodes} - given) & (select_decomp_table().keys() - lowerings.keys())
        assert not stray, f"Inductor expects these to have been decomposed: {stray}"
        if not until:
            found.setdefault((job.group.name, ops, shapes, specs, tuple(job.convention.averaged)), []).append(
                collective_sequence(graph)
            )

    with mock.patch.object(pipeline, "run_after_autograd", noted):
        yield found


def assert_same_collectives(by_rank):
    """A rank that found a graph in Inductor's cache has no entry for it."""
    for a, b in itertools.combinations(by_rank, 2):
        for key in a.keys() & b.keys():
            assert len(a[key]) != len(b[key]) or a[key] == b[key], "the ranks' graphs have different collectives"


def _serve(rank, size, kind, address, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if kind == "like nccl":
        like_nccl.install()
    if kind == "nccl":  # it refuses two ranks on one GPU, unless they seem to be on different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.set_num_threads(1)
    gc.freeze()  # tracing makes many objects, and the collector would keep revisiting them
    gc.set_threshold(100_000)
    torch._inductor.config.compile_threads = 1
    timeout = timedelta(seconds=300)
    dist.init_process_group("nccl" if kind == "nccl" else "gloo", f"file://{address}", timeout, size, rank)
    _groups.update({n: dist.new_group(list(range(n)), timeout) for n in range(1, size + 1)})
    # Every rank must make every group, or their names go out of step.
    _groups["alone"], _groups["neighbours"] = (dist.new_subgroups(n, timeout=timeout)[0] for n in (1, min(size, 2)))
    _groups["across"] = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], timeout)[0] if size >= 4 else None
    while task := pipe.recv():
        ranks, function, args, kwargs = task
        _groups["current"] = _groups[ranks]
        torch.compiler.reset()
        torch.manual_seed(0)
        process_state.part(Warned).clear()
        vars(state_of(group()).part(Ledger)).update(vars(Ledger()))
        wrappers().teams.clear()
        provenance().sequence_dims.clear()
        try:
            with cp_compile.config.patch(mesh=group()), noting_collectives() as collectives:
                pipe.send((True, function(*args, **kwargs), collectives))
        except BaseException:
            pipe.send((False, traceback.format_exc(), None))


class Pool:
    def __init__(self, size, kind="gloo", preloaded=_PRELOADED):
        """`kind` is "gloo", "nccl" or "like nccl"."""
        self.size, self.kind, self.preloaded, self.workers = size, kind, preloaded, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        # Importing Inductor can start CUDA, which no forked process can then use.
        context.set_forkserver_preload(["torch"] if torch.cuda.is_available() else self.preloaded)
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.kind, f"{self.folder.name}/store", theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            self.workers.append((process, ours))

    def run(self, ranks, function, *args, timeout=300, **kwargs):
        """Each rank's result. After a failure the others may be stuck, so the pool starts afresh."""
        if not self.workers:
            self._start()
        pipes, results, collectives = [pipe for _, pipe in self.workers[:ranks]], {}, {}
        deadline = time.monotonic() + timeout
        try:
            for pipe in pipes:
                pipe.send((ranks, function, args, kwargs))
            while pending := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {[pipes.index(pipe) for pipe in pending]} did not finish in {timeout} s"
                for pipe in ready:
                    passed, results[pipe], collectives[pipe] = pipe.recv()
                    assert passed, f"rank {pipes.index(pipe)} of {ranks}:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        assert_same_collectives(collectives.values())
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


def launched():
    """The variables that torchrun would have set, for a script that uses the pool's whole world."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": "0"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "test"}
    return mock.patch.dict(
        os.environ, variables | {"CP_COMPILE_COMPILER": os.environ.get("CP_COMPILE_COMPILER", "eager")}
    )
