"""The private parts of process groups, DDP, FSDP2 and pipelining that we read."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from cp_compile.compat import data_parallel, distributed


@pytest.mark.parametrize("name", distributed.FUNCTIONAL_COLLECTIVES)
def test_a_functional_collective_exists(name):
    library, op = name.split("::")
    assert getattr(getattr(torch.ops, library), op).default.name() == name


def _group_tells_of_itself():
    name = group().group_name
    before = distributed.collectives_started(name)
    dist.all_reduce(torch.ones(1), group=group())
    assert distributed.collectives_started(name) == before + 1
    assert distributed.resolve_process_group(name) is group() and distributed.timeout_of(group()) == 300


def test_a_group_tells_its_timeout_and_counts_its_collectives(pool):
    pool.run(2, _group_tells_of_itself)


def _waiting_is_seen():
    """The watcher thread takes part for rank 1, once it has seen rank 1's own thread wait."""
    other, main, seen = group("neighbours"), threading.get_ident(), []

    def watch():
        deadline = time.monotonic() + 60
        while not any(seen) and time.monotonic() < deadline:
            seen.append(distributed.awaited_collective(sys._current_frames()[main]))
        dist.barrier(other)

    if group().rank() == 1:
        (watcher := threading.Thread(target=watch)).start()
    else:
        dist.barrier(other)
    dist.all_reduce(torch.ones(1), group=group())
    if group().rank() == 1:
        watcher.join()
        assert seen[-1] == ("all_reduce", group().group_name)


def test_a_thread_that_waits_in_a_collective_is_seen(pool):
    pool.run(2, _waiting_is_seen)


def _ddp():
    layer, seen = torch.nn.Linear(2, 2), []
    layer.bias.requires_grad_(False)
    layer.register_forward_hook(lambda *_: seen.append(data_parallel.active_ddp()))
    ddp = torch.nn.parallel.DistributedDataParallel(layer, process_group=group())
    ddp(torch.ones(2))
    assert seen == [ddp] and data_parallel.active_ddp() is None
    assert list(map(id, data_parallel.ddp_parameters(ddp))) == [id(layer.weight)]


def _fsdp():
    model, seen = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False)), []
    mesh = DeviceMesh.from_group(group(), "cpu")
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)

    def look(layer, *_):
        ((record, ranks),) = data_parallel.fsdp_parameters(layer if layer is model[0] else model)
        assert data_parallel.fsdp_unsharded(record) is layer.weight and ranks == {0, 1}
        seen.append(data_parallel.is_freed_after_forward(layer.weight))

    for layer in model:
        layer.register_forward_hook(look, prepend=True)
    model(torch.ones(2))
    assert seen == [True, False]


@pytest.mark.parametrize("wrapper", [_ddp, _fsdp])
def test_a_wrapper_tells_its_parameters(pool, wrapper):
    pool.run(2, wrapper)


def _pipeline_trial():
    layer, seen, rank = torch.nn.Linear(2, 2), [], group().rank()
    layer.register_forward_hook(lambda *_: seen.append(distributed.in_pipeline_trial()))
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu"), group=group()), 2)
    schedule.step() if rank else schedule.step(torch.ones(2, 2))
    return seen


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older trials pass zeros, on which the ranks agree")
def test_the_trial_run_of_a_pipeline_is_told_from_its_steps(pool):
    assert pool.run(2, _pipeline_trial) == [[True, False, False]] * 2
