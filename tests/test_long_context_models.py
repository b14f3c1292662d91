"""Real models with recurrences, top-k attention or pictures, small, over batches of changing size."""

import functools

import pytest
import torch
import transformers
from diffusion_models import TRANSFORMERS, VAES
from epochs import epoch
from families import language_model, vision_language_model
from oracle import assert_close, cp, exhaustive, recording, relative_error, results
from ranks import group
from text_batches import ids

import cp_compile


def _steps(build, sizes):
    build = (TRANSFORMERS | VAES)[build] if isinstance(build, str) else build
    return epoch(build, group(), sizes=sizes, evaluates=False)


def assert_sharded(outcomes):
    for outcome in outcomes:
        assert outcome.error < 1e-5 and outcome.share >= 0.95, outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", exhaustive("bamba"), exhaustive("kimi_linear"), exhaustive("mamba2")]
)
def test_a_recurrence_compiles_once_for_all_lengths(pool, family):
    outcomes = pool.run(2, _steps, functools.partial(language_model, family), [(1, 101), (1, 107), (1, 300)])
    assert_sharded(outcomes)
    assert outcomes[0].graphs == 2  # the first is for one length


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", exhaustive("qwen3_5")])
def test_pictures_and_a_video_of_different_sizes(pool, family):
    assert_sharded(pool.run(2, _steps, functools.partial(vision_language_model, family), [(1, 450)], timeout=600))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Wan's VAE decoder", "Mochi"])
def test_a_video_model(pool, name):
    assert_sharded(pool.run(2, _steps, name, [(1, 521)], timeout=600))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama4_text", "mamba2", exhaustive("mamba")])
def test_experts_by_copies_and_models_with_no_attention(pool, family):
    assert_sharded(pool.run(2, _steps, functools.partial(language_model, family), [(2, 150)]))


def _top_k(family):
    with recording() as record:
        outcome = _steps(functools.partial(language_model, family), [(1, 1400)])
    record.assert_no_square(1400)
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm_moe_dsa", exhaustive("deepseek_v32"), exhaustive("deepseek_v4")])
def test_top_k_attention_builds_no_square(pool, family):
    assert_sharded(pool.run(2, _top_k, family))


def _generation(family):
    model, _ = language_model(family)
    prompt, options = ids(2, 70), {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.eval().generate(prompt, **options).logits
    with cp_compile.config.patch(mesh=None, compiler="eager"), cp_compile.measure() as measured:
        actual = cp_compile.prepare(model).generate(prompt, **options).logits
    assert relative_error(torch.stack(actual), torch.stack(expected)) < 1e-5
    assert measured.sharded_share > 0.9, str(measured)  # each rank decodes alone


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", exhaustive("bamba")])
def test_a_sharded_prompt_leaves_its_state_in_the_cache(world, family):
    world(_generation, family)


def _packed_and_checkpointed():
    """Without its kernels, transformers refuses packed documents, so the oracle takes them one by one."""
    model, _ = language_model("qwen3_5_text")
    model.gradient_checkpointing_enable()
    model.config.use_cache = False
    layer = model.model.layers[0].linear_attn
    layer.A_log.data.fill_(-4)  # so that a state outlasts a rank's tokens
    layer.conv1d.weight.data[..., :-1] = 0  # only causal_conv1d keeps documents apart
    compiled, parameters = cp(model, fullgraph=False, compiler="inductor"), dict(model.named_parameters())
    del parameters["model.layers.0.linear_attn.conv1d.weight"]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for lengths in [(70, 9, 200), (130, 41)]:
        documents = [ids(1, length) for length in lengths]
        batch = collate([{"input_ids": x[0].tolist()} for x in documents])
        with cp_compile.measure() as measured:
            actual = results(lambda **batch: compiled(**batch).logits, (), batch, parameters)
        expected = results(lambda *parts: torch.cat([model(x).logits for x in parts], 1), documents, {}, parameters)
        assert_close(actual, expected)
        assert measured.sharded_share > 0.99, str(measured)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_packed_documents_under_checkpoints_and_inductor(pool):
    pool.run(2, _packed_and_checkpointed, timeout=900)
