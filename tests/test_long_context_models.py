"""Real models with recurrences, top-k attention or pictures, small, over batches of changing size."""

import functools

import pytest
from diffusion_models import TRANSFORMERS, VAES
from epochs import epoch
from families import language_model, vision_language_model
from oracle import exhaustive, recording
from ranks import group


def _steps(build, sizes):
    build = (TRANSFORMERS | VAES)[build] if isinstance(build, str) else build
    return epoch(build, group(), sizes=sizes, evaluates=False)


def assert_sharded(outcomes):
    for outcome in outcomes:
        assert outcome.error < 1e-5 and outcome.share >= 0.95, outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", exhaustive("kimi_linear"), exhaustive("mamba2")])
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
    assert_sharded(pool.run(2, _steps, name, [(1, 300)], timeout=600))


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
@pytest.mark.parametrize("family", ["glm_moe_dsa", exhaustive("deepseek_v32")])
def test_top_k_attention_builds_no_square(pool, family):
    assert_sharded(pool.run(2, _top_k, family))
