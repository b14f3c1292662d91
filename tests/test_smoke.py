"""One short pass through every layer of the package. CI also runs it on the oldest torch that we support."""

import copy
from unittest import mock

import pytest
from memory_plans import AMPLE, OFFLOAD, following
from models import GPT, tokens
from oracle import assert_close, cp, recording, results
from ranks import group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import cp_compile


def _step():
    model, ids = GPT(vocabulary=67, layers=1), tokens(23)
    reference = copy.deepcopy(model)
    reference(ids, ids)[1].backward()
    cp_compile.reduce_once(fully_shard(model, mesh=DeviceMesh.from_group(group(), "cpu")))
    with mock.patch.multiple("cp_compile.passes.memory.logits", NARROWEST=50, FEWEST=1), recording() as record:
        cp(model, fullgraph=False, compiler="inductor")(ids, ids)[1].backward()
    found = {name: x.grad.full_tensor() for name, x in model.named_parameters()}
    assert_close(found, {name: x.grad for name, x in reference.named_parameters()})
    assert record.attention[0].call.group.size == 2 and record.bytes_reduced <= 16
    assert cp_compile.ops.chunked._load.cache_info().currsize


@pytest.mark.slow
def test_a_step_with_fsdp_and_inductor(pool):
    pool.run(2, _step)


def _steps_under_a_budget():
    model = GPT(layers=2)
    compiled = cp(model, compiler="inductor", memory_budget=AMPLE, dynamic=True)
    for rows, length in ((2, 61), (3, 90), (5, 75)):
        ids, parameters = tokens(length, rows), dict(model.named_parameters())
        with following(OFFLOAD), recording() as record:
            found = results(compiled, (ids, ids), None, parameters)
        assert_close(found, results(model, (ids, ids), None, parameters))
        assert {(plan.call.group.size, len(plan.head_groups)) for plan in record.attention} == {(2, 2)}


@pytest.mark.slow
def test_tiles_and_offloading_under_inductor(pool):
    pool.run(2, _steps_under_a_budget, timeout=600)
