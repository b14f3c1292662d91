"""Context parallelism beside data and tensor parallelism, on four ranks. Raw gradients are compared."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import GPT, tokens
from oracle import assert_close, check, cp, recording
from ranks import group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def gradients(model):
    grads = {f"gradient of {name}": x.grad for name, x in model.named_parameters()}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in grads.items()}


def _data_parallel(wrapper, cp_size, per_block):
    model = GPT(width=256, heads=4, layers=2)  # large enough for DDP to split its graph
    reference = copy.deepcopy(model)
    options = {"mesh": group({1: "alone", 2: "neighbours", 4: "current"}[cp_size]), "compiler": "eager", "strict": True}
    for block in model.blocks if per_block else ():
        block.compile(backend="cp", options=options)
    if wrapper == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group(), "cpu"))
    program = DistributedDataParallel(model, process_group=group(), bucket_cap_mb=1) if wrapper == "ddp" else model
    program = program if per_block else torch.compile(program, backend="cp", options=options)
    for length in (23, 23):
        ids = tokens(length, batch=4)
        mine = ids.chunk(4 // cp_size)[group().rank() // cp_size]
        model.zero_grad()
        reference.zero_grad()
        reference(ids, ids)[1].backward()
        with recording() as record:
            program(mine, mine)[1].backward()
        assert_close(gradients(model), gradients(reference))
        assert [plan.call.group.size for plan in record.attention] == [cp_size] * 2


@pytest.mark.parametrize(
    ("wrapper", "cp_size", "per_block"), [("ddp", 1, True), ("ddp", 2, False), ("fsdp", 2, True), ("fsdp", 4, False)]
)
def test_one_global_batch_however_it_is_divided(pool, wrapper, cp_size, per_block):
    pool.run(4, _data_parallel, wrapper, cp_size, per_block)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (torch.nn.Linear(16, 16, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, 4)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)).sin().mean()


def _tensor_parallel():
    model, x = Attention(), torch.randn(2, 23, 16)
    reference = copy.deepcopy(model)
    expected = reference(x)
    expected.backward()
    plan = {"q": ColwiseParallel(), "k": ColwiseParallel(), "v": ColwiseParallel(), "out": RowwiseParallel()}
    parallelize_module(model, DeviceMesh.from_group(group("neighbours"), "cpu"), plan)
    with recording() as record:
        loss = cp(model, mesh=group("across"))(x)
        loss.backward()
    torch.testing.assert_close(loss, expected)
    assert_close(gradients(model), gradients(reference))
    assert (record.attention[0].call.heads, record.attention[0].call.group.size) == (2, 2)


def test_tensor_parallelism(pool):
    pool.run(4, _tensor_parallel)


def _memory_budget():
    ids = tokens(53)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert len(check(GPT(), ids, ids).attention) == 2


def test_a_memory_budget_with_uneven_shards(pool):
    pool.run(2, _memory_budget)
