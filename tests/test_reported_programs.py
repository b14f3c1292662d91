"""Programs that users have reported against other libraries: pictures, hybrids, rolling caches and pipelines."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from architectures import ARCHITECTURES, WIDE, collated, ids
from epochs import epoch
from models import Block
from oracle import assert_close, cp, exhaustive, recording
from ranks import group
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

HYBRID = WIDE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {f"linear_{name}": n for name, n in (("key_head_dim", 8), ("value_head_dim", 8))}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
TOWER |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
PICTURE = 3


def two_pictures(rows, length):
    grids, tokens = torch.tensor([[1, 8, 12], [1, 10, 6]]), ids(1, length)
    tokens[0, 5:29] = tokens[0, 40:55] = PICTURE
    pictures = {"pixel_values": torch.randn(int(grids.prod(1).sum()), 12), "image_grid_thw": grids}
    return collated(tokens) | pictures | {"mm_token_type_ids": (tokens == PICTURE).long()}


def with_pictures(family, text):
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    config = kind.config_class(
        text_config=text | {"rope_parameters": ROPE}, vision_config=TOWER, image_token_id=PICTURE
    )
    return kind(config), two_pictures


def hybrid():
    config = transformers.Qwen3_5TextConfig(**HYBRID, rope_parameters=ROPE)
    return transformers.Qwen3_5ForCausalLM(config), lambda *size: collated(ids(*size))


MODELS = {
    "Qwen3-VL, two pictures": (lambda: with_pictures("Qwen3VL", WIDE), [(1, 101)]),
    "Qwen3.5, two pictures": (lambda: with_pictures("Qwen3_5", HYBRID), [(1, 101)]),
    "Qwen3.5, two lengths": (hybrid, [(1, 101), (1, 107)]),
    "Bamba, two lengths": (ARCHITECTURES["Bamba"], [(1, 101), (1, 107)]),
}


def _model(name):
    build, sizes = MODELS[name]
    return epoch(build, group(), sizes=sizes, evaluates=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x if x.startswith("Qwen3-VL") else exhaustive(x) for x in MODELS])
def test_a_model_with_pictures_or_a_recurrence(pool, name):
    for outcome in pool.run(2, _model, name, timeout=900):
        assert outcome.error < 1e-5 and outcome.share > 0.5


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
        return found | dict(zip("kv", cache))

    layer, noise = VideoLayer(), torch.randn(1, 37, 16)
    with recording() as record:
        assert_close(generate(cp(layer, strict=False)), generate(layer))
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
