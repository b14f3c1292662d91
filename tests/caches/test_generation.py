"""``prepare(model).generate`` gives one device's text, from a cache that stays sharded and in place."""

import contextlib
import copy
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from inference import MODEL
from models import causal_lm, tokens
from oracle import cp, exhaustive, relative_error, slow
from ranks import group
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

import cp_compile
from cp_compile.attention import decoding
from cp_compile.attention.plan import Plan

SCORES = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(scope="module")
def pair():
    from conftest import running

    yield from running(2, "like nccl")


@contextlib.contextmanager
def prepared(model, compiler=None, **options):
    with cp_compile.config.patch(mesh=None, compiler=compiler or os.environ.get("CP_COMPILE_COMPILER", "eager")):
        yield cp_compile.prepare(copy.deepcopy(model.eval()), strict=True, **options)


def compare(ours, model, prompt, theirs=None, **options):
    """Both results. `theirs` replaces options for the model on one device."""
    found = []
    with mock.patch.object(decoding, "_read", wraps=decoding._read) as read:
        for each, changes in ((ours, {}), (model, theirs or {})):
            torch.manual_seed(1)
            found.append(each.generate(prompt, **{"max_new_tokens": 6} | SCORES | options | changes))
    assert "cache_implementation" in options or read.call_count >= 2 * (len(found[0].logits) - 1)
    assert torch.equal(found[0].sequences, found[1].sequences)
    assert relative_error(*(torch.stack(x.logits) for x in found)) < 1e-5
    return found


def assert_divided(cache, most):
    for x in (x for layer in cache.layers for x in (layer.keys, layer.values)):
        assert x.local.untyped_storage().nbytes() <= most * x.numel() * x.element_size() / dist.get_world_size()


def left_padded(length):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, : length * 2 // 3] = 0
    return {"prompt": tokens(length) * mask, "attention_mask": mask}


def _long_runs():
    model = causal_lm(num_hidden_layers=1)
    with prepared(model) as ours:
        for length in (300, 411):
            compare(ours, model, tokens(length, 1))
        graphs = counters["stats"]["unique_graphs"]
        for length, count in ((250, 200), (501, 3), (1000, 60)):
            assert_divided(compare(ours, model, tokens(length, 1), max_new_tokens=count)[0].past_key_values, 1.05)
        assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
def test_a_growing_cache_stays_even_and_nothing_compiles_after_the_second_prompt(pair):
    pair.run(2, _long_runs)


def _steps(kind):
    model = causal_lm()
    cache = transformers.StaticCache(model.config, 1100) if kind == "static" else transformers.DynamicCache()
    with prepared(model, dynamic=True) as ours, torch.no_grad():
        ours(input_ids=tokens(1000, 1), past_key_values=cache, logits_to_keep=1)
        for _ in range(2):
            ours(input_ids=tokens(1, 1), past_key_values=cache)
        address = cache.layers[1].keys.local.data_ptr()
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
            mock.patch.object(Plan, "__init__", None),
            cp_compile.measure() as measured,
        ):
            ours(input_ids=tokens(1, 1), past_key_values=cache)
    with_keys = [call for call in exchanges.call_args_list if len(call.args[1]) != 2 * 5 * 8]  # the others are headers
    assert len(with_keys) == 2 and not measured.gathered_bytes
    assert cache.layers[1].keys.local.data_ptr() == address
    assert_divided(cache, 1.05)
    stored = weakref.ref(cache.layers[1].keys.local.untyped_storage())
    del cache, exchanges, with_keys
    assert stored() is None


@pytest.mark.parametrize("kind", [slow("growing"), slow("static")])
def test_a_step_has_one_message_a_layer_and_no_plan_or_copy(pair, kind):
    pair.run(2, _steps, kind)


WINDOW = {"family": "Mistral", "sliding_window": 70}
CASES = {
    "padded and sampled": ({}, {"do_sample": True}),
    "beams": ({}, {"num_beams": 3}),
    "static": ({}, {"cache_implementation": "static"}),
    "static beams": ({}, {"cache_implementation": "static", "num_beams": 2}),
    "a window": (WINDOW, {"max_new_tokens": 30}),
    "a static window": (WINDOW, {"cache_implementation": "static"}),
    "chunks": ({}, {"prefill_chunk_size": 40}),
    "static chunks": ({}, {"prefill_chunk_size": 40, "cache_implementation": "static"}),
    "sinks": ({"family": "GptOss", "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 70}, {}),
    "soft caps": ({"family": "Gemma2", "attn_implementation": "eager", "num_hidden_layers": 2}, {}),
}


def _case(name, compiler=None):
    changes, options = CASES[name]
    model = causal_lm(**{"num_hidden_layers": 1} | changes)
    with prepared(model, compiler) as ours:
        for length in (120, 163):
            assert_divided(compare(ours, model, **left_padded(length), **options)[0].past_key_values, 1.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x if x in ("beams", "static", "a window") else exhaustive(x) for x in CASES])
def test_a_left_padded_batch(pair, name):
    pair.run(2, _case, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padded and sampled", exhaustive("static")])
def test_under_inductor(pair, name):
    pair.run(2, _case, name, "inductor", timeout=600)


def _turns():
    model = causal_lm(num_hidden_layers=1)
    with prepared(model) as ours:
        found = compare(ours, model, tokens(90, 1))
        for dropped, added in ((0, 30), (4, 2), (2, 0)):
            for each in found:
                each.past_key_values.crop(-dropped)
            text = torch.cat([found[0].sequences[:, : -dropped or None], tokens(added, 1)], 1)
            mine, theirs = ({"past_key_values": each.past_key_values} for each in found)
            found = compare(ours, model, text, theirs, **mine)
            assert_divided(found[0].past_key_values, 1.15)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_cropping_and_further_turns(world):
    world(_turns)


def _pipeline():
    import diffusers
    from diffusion_models import TRANSFORMERS

    transformer = TRANSFORMERS["Wan 2.1"]()[0].eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer)
    pipeline.set_progress_bar_config(disable=True)
    prompts = {
        name: torch.randn(1, 5, transformer.config.text_dim) for name in ("prompt_embeds", "negative_prompt_embeds")
    }

    def video(frames):
        options = {"num_inference_steps": 2, "output_type": "latent", "generator": torch.Generator().manual_seed(0)}
        return pipeline(**prompts, height=96, width=128, num_frames=frames, **options).frames

    expected = [video(frames) for frames in (5, 9)]
    with cp_compile.config.patch(mesh=None), cp_compile.measure() as measured:
        assert cp_compile.prepare(pipeline) is pipeline
        found = [video(frames) for frames in (5, 9)]
    assert all(type(a) is torch.Tensor and relative_error(a, b) < 1e-5 for a, b in zip(found, expected))
    assert measured.sharded_share > 0.9, str(measured)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pipeline_of_diffusers(pair):
    pair.run(2, _pipeline, timeout=900)


def _pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    question = "Here is a list: " + ", ".join(map(str, range(0, 300, 3))) + ". What do these numbers have in common?"
    chat = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template
    prompt = chat([{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt").input_ids
    with prepared(model, "inductor") as ours:
        for beams in (1, 3):
            found, expected = (x.generate(prompt, max_new_tokens=32, num_beams=beams, **SCORES) for x in (ours, model))
            assert torch.equal(found.sequences, expected.sequences)
            assert_divided(found.past_key_values, 1.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pretrained_model_greedy_and_with_beams(pair):
    pair.run(2, _pretrained, timeout=1800)


def _under_ddp():
    model = causal_lm(intermediate_size=8000, initializer_range=0.05).eval()  # several buckets
    wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=group(), bucket_cap_mb=1)
    compiled, caches = cp(wrapped, fullgraph=False, outputs="sharded"), [transformers.DynamicCache() for _ in range(2)]
    for ids in (tokens(40, 1), tokens(1, 1)):
        with torch.no_grad():
            found, expected = (x(ids, past_key_values=cache).logits for x, cache in zip((compiled, model), caches))
        assert relative_error(cp_compile.full(found), expected) < 1e-5
    assert_divided(caches[0], 1.15)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_cache_in_the_pieces_that_ddp_cuts(pair):
    pair.run(2, _under_ddp)
