"""Programs that users have reported against other libraries: pictures, hybrids, rolling caches and pipelines."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import Block
from oracle import assert_close, cp, recording
from ranks import group
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import cp_compile


class VideoLayer(torch.nn.Module):
    """It keeps its first block of frames, and rolls the others through a buffer of three blocks."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)

    def forward(self, x, cache, filled):
        block = x.shape[1]
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        start = min(filled, 2 * block)
        for buffer, new in zip(cache, (k, v)):
            if filled > start:
                buffer[:, :, block:start] = buffer[:, :, 2 * block :].clone()
            buffer[:, :, start : start + block] = new
        seen = (buffer[:, :, : start + block] for buffer in cache)
        return x + self.out(F.scaled_dot_product_attention(q, *seen).transpose(1, 2).flatten(2))


@torch.no_grad()
def _video():
    def generate(layer):
        x, cache, found = noise, [torch.zeros(1, 2, 111, 8) for _ in "kv"], {}
        for number in range(5):
            x = found[f"block {number}"] = layer(x.tanh(), cache, 37 * number)
        return found | dict(zip("kv", cp_compile.full(cache)))

    layer, noise = VideoLayer(), torch.randn(1, 37, 16)
    with recording() as record:
        assert_close(generate(cp(layer)), generate(layer))
    assert [plan.call.group.size for plan in record.attention] == [2] * 5


def test_a_video_made_block_by_block_with_a_rolling_cache(pool):
    pool.run(2, _video)


def _pipeline():
    """Two stages, each on two ranks. Freed memory differs by rank, and the trial run reads it."""
    blocks, (x, target) = torch.nn.Sequential(Block(8, 2), Block(8, 2)), torch.randn(2, 4, 24, 8)
    reference, number = copy.deepcopy(blocks), group("across").rank()
    F.mse_loss(reference(x), target).backward()
    stage = PipelineStage(cp(blocks[number], mesh=group("neighbours")), number, 2, x.device, group=group("across"))
    schedule = ScheduleGPipe(stage, 2, F.mse_loss)
    leftovers = [torch.full((2, 24, 8), float(dist.get_rank())) for _ in range(50)]
    del leftovers
    with recording() as record:
        schedule.step(target=target) if number else schedule.step(x)
    found, expected = ({n: x.grad for n, x in each[number].named_parameters()} for each in (blocks, reference))
    assert_close(found, expected)
    assert {plan.call.group.size for plan in record.attention} == {2}


def test_compiled_stages_of_a_pipeline(pool):
    pool.run(4, _pipeline)
