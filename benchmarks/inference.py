"""Decoding with a long cache, and a video made block by block, against one device with and without Inductor.

torchrun --standalone --nproc-per-node 2 benchmarks/inference.py
"""

import copy
import functools

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from harness import Table, alone, race, seconds
from torch import nn

import cp_compile
from cp_compile.ir.sizes import in_units

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: What a static cache has room for, beyond the prompt.
ROOM = 256
#: The tokens whose logits are compared. The rounding error of a single one varies tenfold.
CHECKED = 16


def _by_inductor(model):
    """In a frame of its own. Only rank 0 runs it, and what Dynamo learns of its sizes must not reach our graphs."""
    return torch.compile(lambda *args, **kwargs: model(*args, **kwargs))


def _filled(config, length, is_static, device, place=lambda x: x):
    """Random keys and values, which cost as much to read as a real prompt's."""
    cache = transformers.StaticCache(config, length + ROOM) if is_static else transformers.DynamicCache(config=config)
    torch.manual_seed(length)
    for layer in cache.layers:
        layer.update(*torch.randn(2, 1, config.num_key_value_heads, length, config.head_dim, device=device))
        layer.keys, layer.values = place(layer.keys), place(layer.values)
    return cache


def _cache_bytes(cache):
    parts = [getattr(x, "local", x) for layer in cache.layers for x in (layer.keys, layer.values)]
    return harness.largest(sum(x.untyped_storage().nbytes() for x in parts))


@torch.no_grad()
def decoding(device, lengths):
    """On one device, the eager and the compiled model take turns on one cache."""
    kinds = {"growing": False, "static": True}
    columns = "one device, eager", "Inductor", "ours", "speed-up", "over the best of both caches", "cache per rank"
    table = Table("decoding", "prompt", "cache", *columns)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    models = {"eager": model, "Inductor": _by_inductor(model), "ours": cp_compile.prepare(copy.deepcopy(model))}
    tokens = torch.randint(model.config.vocab_size, (CHECKED, 1, 1), device=device)

    def steps(model, cache, count=CHECKED):
        return [torch.cat([model(input_ids=token, past_key_values=cache).logits for token in tokens[:count]])]

    def in_float64(length):
        return steps(copy.deepcopy(model).double(), _filled(model.config, length, False, device, torch.Tensor.double))

    def add_rows(length):
        contenders, caches, exact = {}, {}, alone(functools.partial(in_float64, length))()
        for kind, is_static in kinds.items():
            fill = functools.partial(_filled, model.config, length, is_static, device)
            whole, caches[kind] = alone(fill)(), fill(lambda x: cp_compile.shard(x, 2))
            found = steps(models["ours"], caches[kind])
            if exact:  # as in the zoo, at most twice as far from float64 as one device
                errors = harness.error(found, exact), harness.error(steps(model, whole), exact)
                assert errors[0] <= 2 * errors[1], errors
            for name, each in models.items():
                step = functools.partial(steps, each, caches[kind] if name == "ours" else whole, 1)
                contenders[kind, name] = step if name == "ours" else alone(step)
        race(contenders, lambda _: None, most_rounds=1)  # in which lengths become symbolic
        times = race(contenders, lambda _: None, most_rounds=ROOM // 4)
        best = min(time for (_, name), time in times.items() if name != "ours")
        for kind in kinds:
            *theirs, ours = (times[kind, name] for name in models)
            gains = f"{min(theirs) / ours:.2f}x", f"{best / ours:.2f}x"
            total = 2 * len(caches[kind].layers) * caches[kind].layers[0].keys.nbytes
            table.row(length, kind, *map(seconds, (*theirs, ours)), *gains, f"{_cache_bytes(caches[kind]) / total:.3f}")

    for length in lengths:
        add_rows(length)
    table.finish()


class RollingBlock(nn.Module):
    """A block of a video transformer. It attends to the first frames, and to the latest that its cache has room for."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x, cache, start, rolls):
        size = x.shape[1]
        q, *new = self.qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, -1, 64)).unbind(2)
        for stored, tokens in zip(cache, new):
            if rolls:
                stored[:, size:start] = stored[:, 2 * size :].clone()
            stored[:, start : start + size] = tokens
        q, k, v = (each.transpose(1, 2) for each in (q, *(stored[:, : start + size] for stored in cache)))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(F.rms_norm(x, x.shape[-1:]))


class RollingVideo(nn.Module):
    WIDTH, LAYERS, CACHED, BLOCKS, STEPS = 256, 4, 4, 6, 2

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(RollingBlock(self.WIDTH) for _ in range(self.LAYERS))

    def forward(self, x, caches, start, rolls):
        for block, cache in zip(self.blocks, caches):
            x = block(x, cache, start, rolls)
        return x

    @classmethod
    def generate(cls, model, noise):
        """The last block."""
        size, shape = noise.shape[1], (1, cls.CACHED * noise.shape[1], cls.WIDTH // 64, 64)
        caches = [[noise.new_zeros(shape) for _ in "kv"] for _ in range(cls.LAYERS)]
        for block in range(cls.BLOCKS):
            x = noise.roll(block, 2)
            for step in range(cls.STEPS):
                start, rolls = size * min(block, cls.CACHED - 1), block >= cls.CACHED and step == 0
                x = x - cp_compile.full(model(x, caches, start, rolls)) / 4
        return x


@torch.no_grad()
def video(device, lengths):
    columns = "one device, eager", "Inductor", "ours", "speed-up", "peak under Inductor", "ours"
    table, model = Table("video", "tokens a block", *columns), RollingVideo().to(device)
    models = {"eager": model, "Inductor": _by_inductor(model), "ours": torch.compile(model, backend="cp")}

    def check(found):
        if dist.get_rank() == 0:
            harness.assert_same([found["ours"]], [found["eager"]])

    for length in lengths:
        noise = torch.randn(1, length, RollingVideo.WIDTH, device=device)
        runs = {name: functools.partial(RollingVideo.generate, each, noise) for name, each in models.items()}
        runs |= {name: alone(runs[name]) for name in ("eager", "Inductor")}
        *theirs, ours = race(runs, check).values()
        peaks = [in_units(harness.peak_bytes(runs[name], device)[1]) for name in ("Inductor", "ours")]
        table.row(length, *map(seconds, (*theirs, ours)), f"{min(theirs) / ours:.2f}x", *peaks)
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"decoding": (decoding, [8192, 32768]), "video": (video, [1560])})
