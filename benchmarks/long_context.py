"""A training step of two of today's long-context families: a hybrid with Gated DeltaNet, and top-k sparse attention.

torchrun --standalone --nproc-per-node 2 benchmarks/long_context.py
"""

import functools
from unittest import mock

import harness
import recipes
import torch
import torch.distributed as dist
import transformers
from harness import Table, beside_ours, race, seconds

from cp_compile.passes import pipeline
from cp_compile.passes.masks.lists import list_keys
from cp_compile.passes.memory.selection import tile_selections

SIZES = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "use_cache": False}
SHORT, LONGEST_SQUARE = 700, 16384


def _build(kind, device, **config):
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | config)).to(device, torch.bfloat16 if device.type == "cuda" else None)


def qwen(device):
    """Three layers of Gated DeltaNet to one of attention, as in the released models."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
    config = linear | {"linear_value_head_dim": 64, "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64}
    return _build(transformers.Qwen3_5ForCausalLM, device, **config)


def glm(device):
    latent = {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
    indexer = {"index_topk": 512, "index_n_heads": 4, "index_head_dim": 32}
    config = latent | indexer | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    model = _build(transformers.GlmMoeDsaForCausalLM, device, **config)
    model.model.layers[0].self_attn.indexer.requires_grad_(False)  # the loss does not reach it
    return model


def _agree(results):
    for result in filter(None, results.values()):
        harness.assert_same(result[:1], results["ours"][:1])


def _on_all_threads(step):
    def run():
        torch.set_num_threads(dist.get_world_size())
        result = step()
        torch.set_num_threads(1)
        return result

    return run


def hybrid(device, lengths):
    model = qwen(device)
    steps = {"ours": recipes.ours(model), "one rank": recipes.one_rank(model), "eager": recipes.whole_batch(model)}
    for step in steps.values():
        step(*recipes.batch(SHORT, device))
    table = Table("hybrid", "tokens", "ours", "one rank", "eager, on as many threads")
    for length in lengths:
        calls = {name: functools.partial(step, *recipes.batch(length, device)) for name, step in steps.items()}
        calls |= {"one rank": harness.alone(calls["one rank"]), "eager": harness.alone(_on_all_threads(calls["eager"]))}
        times = race(calls, _agree, is_warm=True)
        others = (beside_ours(times, name) for name in ("one rank", "eager"))
        table.row(length, seconds(times["ours"]), *others)
    table.finish()


def compile_time(device, lengths):
    """The first step, with empty caches. A small Llama goes first, and pays for what a process does once."""
    table = Table("hybrid-compile", "model, 4 layers", "tokens", "compile time")
    builds = [
        ("", lambda _: recipes.llama(device, 1), SHORT),
        ("Llama", lambda _: recipes.llama(device, 4), lengths[0]),
    ]
    for name, build, length in builds + [("Qwen3.5", qwen, length) for length in lengths]:
        torch.compiler.reset()
        with torch._inductor.utils.fresh_cache():
            step = functools.partial(recipes.ours(build(device)), *recipes.batch(length, device))
            taken = harness.timed(step)[1] - harness.timed(step)[1]
        if name:
            table.row(name, length, seconds(taken))
    table.finish()


def sparse(device, lengths):
    """The peer is our backend without the two passes for top-k attention: the scores and the mask are then squares."""
    model = glm(device)
    dense = [each for each in pipeline.PASSES if each.run not in (list_keys, tile_selections)]
    steps = {"ours": recipes.ours(model), "dense": recipes.ours(model, strict=False)}
    steps["dense"] = mock.patch.object(pipeline, "PASSES", dense)(steps["dense"])  # `strict` gives it its own cache key
    for step in steps.values():
        step(*recipes.batch(SHORT, device))
    table, calls = Table("sparse", "tokens", "ours", "peak", "with squares", "peak"), {}
    for length in lengths:
        names = steps if length <= LONGEST_SQUARE else ["ours"]
        calls[length] = {name: functools.partial(steps[name], *recipes.batch(length, device)) for name in names}
    all_times = [
        race(each, _agree, is_warm=True) for each in calls.values()
    ]  # first, since measuring peaks slows malloc
    for (length, each), times in zip(calls.items(), all_times):
        peaks = {name: f"{harness.peak_bytes(call, device)[1] / 2**20:.0f} MiB" for name, call in each.items()}
        theirs = [beside_ours(times, "dense"), peaks["dense"]] if "dense" in times else ["-", "-"]
        table.row(length, seconds(times["ours"]), peaks["ours"], *theirs)
    table.finish()


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "hybrid": (hybrid, [8192, 16384, 32768]),
            "compile": (compile_time, [4096]),
            "sparse": (sparse, [8192, 16384, 32768]),
        },
    )
