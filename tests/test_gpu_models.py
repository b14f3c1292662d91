"""Real models on a GPU with default settings: other libraries' kernels, recurrences, top-k, shared prompts."""

import copy
from unittest import mock

import pytest
import torch
from conftest import running
from families import language_model
from models import causal_lm, tokens
from oracle import assert_as_exact, assert_close, cp, results
from rollouts import assert_shared, rollouts
from text_batches import language
from torch.utils._pytree import tree_map

import cp_compile
from cp_compile.attention import decoding
from cp_compile.kernels import recurrence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES = [(2, 700), (3, 531)]


@pytest.fixture(scope="module")
def nccl():
    yield from running(2, "nccl")


def _steps(model, batches, exact=None):
    """Compares each batch's results, and returns its measurement. A `model` in bfloat16 has an `exact` twin."""

    def run(program, owner, batch):
        return results(lambda **batch: program(**batch).loss, (), batch, dict(owner.named_parameters()))

    compiled, measurements = cp(model, fullgraph=False, compiler="inductor"), []
    for batch in tree_map(torch.Tensor.cuda, batches):
        with cp_compile.measure() as measured:
            actual = run(compiled, model, batch)
        if exact:
            assert_as_exact(actual, run(model, model, batch), run(exact, exact, batch))
        else:
            assert_close(actual, run(model, model, batch))
        assert measured.sharded_share > 0.95, str(measured)
        measurements.append(measured)
    return measurements


def _family(family):
    """Without experts, whose grouped product in float32 is an op of its own in some releases of transformers."""
    torch.backends.cudnn.allow_tf32 = False
    model = language_model(family)[0].cuda().eval()
    model.config.use_cache = False
    for layer in model.model.layers:
        layer.mlp = torch.nn.Identity()
    _steps(model, [language(*size) for size in SIZES])


@pytest.mark.parametrize("family", ["bamba", "glm_moe_dsa"])
def test_recurrences_and_top_k_attention(nccl, family):
    nccl.run(2, _family, family)


def _in_bfloat16():
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "vocab_size": 9000}
    model = causal_lm(**sizes, initializer_range=0.02, use_cache=False).cuda().bfloat16()
    return model, copy.deepcopy(model).float()


def _shared_prompts():
    model, exact = _in_bfloat16()
    for measured in _steps(model, [rollouts(4, 900, 100, left=5, right=3), rollouts(3, 1200, 70)], exact):
        assert_shared(measured, 0.5)


def test_shared_prompts(nccl):
    nccl.run(2, _shared_prompts)


def _liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, exact = _in_bfloat16()
    with mock.patch.dict(vars(modeling_llama)):  # which Liger changes
        apply_liger_kernel_to_llama(model=model)
        assert not any(x.gathered_bytes for x in _steps(model, [language(*size) for size in SIZES], exact))


def test_liger(nccl):
    pytest.importorskip("liger_kernel")
    nccl.run(2, _liger)


def _fla(name, trains):
    from fla import ops

    def program(q, k, v, g, beta):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return getattr(ops, name)(q, k, v, g=-g.float().sigmoid() / 256, beta=beta.sigmoid(), **options)

    wide, narrow = (1, 3000, 2, 64), (1, 3000, 2)
    shapes = wide, wide, wide, wide if "kda" in name else narrow, narrow
    half = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=trains) for shape in shapes]
    exact = results(cp(program), [x.float() for x in half])  # with our own kernel, which the CPU's tests check
    with mock.patch.object(recurrence, "_by_chunks", None), cp_compile.measure() as measured:
        actual = results(cp(program), half)
    assert_as_exact(actual, results(program, half), exact)
    assert measured.flops.sharded > 0 and measured.sharded_share == 1


@pytest.mark.parametrize(("name", "trains"), [("chunk_gated_delta_rule", False), ("chunk_kda", True)])
def test_flash_linear_attention(nccl, name, trains):
    """On Hopper it refuses to train the gated delta rule with a triton older than 3.7.1."""
    pytest.importorskip("fla")
    nccl.run(2, _fla, name, trains)


def _generates(cache, mode):
    model = causal_lm(hidden_size=128, head_dim=32, initializer_range=0.1).cuda().eval()
    with cp_compile.config.patch(mesh=None):
        ours = cp_compile.prepare(copy.deepcopy(model), strict=True, mode=mode)
    options = {"cache_implementation": cache, "max_new_tokens": 20, "eos_token_id": None, "pad_token_id": 0}
    options |= {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        prompt = tokens(900).cuda()
        mask = (torch.arange(900) >= torch.tensor([[300], [0]])).cuda().long()
        with mock.patch.object(decoding, "_attend", wraps=decoding._attend) as attend:
            found, expected = (x.generate(prompt, attention_mask=mask, **options) for x in (ours, model))
        assert_close(*({"logits": torch.stack(x.logits)} for x in (found, expected)))
        assert found.past_key_values.layers[1].keys.local.shape[2] < 480
        # Python runs attention while a graph warms up and while it is recorded, and never again.
        assert attend.call_count == 2 * 19 if mode == "default" else attend.call_count <= 2 * 2


@pytest.mark.parametrize(("cache", "mode"), [("dynamic", "default"), ("static", "reduce-overhead")])
def test_generation(nccl, cache, mode):
    nccl.run(2, _generates, cache, mode)
