"""Real models compute a shared prompt once, and give what the plain batch gives."""

import copy
import functools

import pytest
import torch
from families import language_model
from models import causal_lm
from oracle import cp, exhaustive, relative_error
from ranks import group
from rollouts import assert_shared, compare, rollouts
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cp_compile


def _steps(build, options):
    model = build()
    compiled = cp(model, **options)
    for batch in (rollouts(3, 60, 11, left=5, right=3), rollouts(4, 75, 9), rollouts(2, 90, 14, right=6)):
        assert_shared(compare(compiled, model, kwargs=batch), 0.65)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_llama(pool, ranks):
    pool.run(ranks, _steps, functools.partial(causal_lm, num_hidden_layers=1), {"dynamic": True})


def _family(name):
    torch.manual_seed(0)
    model = language_model(name)[0].eval()
    model.config.use_cache, model.config.output_router_logits = False, True
    assert_shared(compare(cp(model, fullgraph=False, strict=False), model, kwargs=rollouts(3, 130, 11, right=3)), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_text", "gemma2", exhaustive("gpt2"), exhaustive("lfm2")])
def test_experts_recurrences_and_windows(pool, name):
    pool.run(2, _family, name)


def _checkpointed_adapters():
    import peft

    model = causal_lm(use_cache=False)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    reference = copy.deepcopy(model.train())
    with cp_compile.config.patch(mesh=None, compiler="eager"):
        assert_shared(compare(cp_compile.prepare(model), reference, kwargs=rollouts(3, 60, 11)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lora_under_checkpoints(world):
    world(_checkpointed_adapters)


def _wrapped(wrapper):
    sizes = {"intermediate_size": 8000, "initializer_range": 0.05} if wrapper == "DDP" else {}  # several buckets
    reference, mesh = causal_lm(use_cache=False, **sizes), DeviceMesh.from_group(group(), "cpu")
    model = copy.deepcopy(reference)
    if wrapper == "DDP":
        compiled = cp(DistributedDataParallel(model, process_group=group(), bucket_cap_mb=1), fullgraph=False)
    else:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        compiled = cp(model, fullgraph=False)
    for batch in (rollouts(3, 60, 11, left=5), rollouts(3, 60, 11, right=3)):
        with cp_compile.measure() as measured:
            (loss := compiled(**batch).loss).backward()
        (expected := reference(**batch).loss).backward()
        assert relative_error(loss.detach(), expected.detach()) < 1e-5
        assert len(measured.prefixes) > 2, str(measured)
        assert_shared(measured)
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert relative_error(ours.grad if wrapper == "DDP" else ours.grad.full_tensor(), theirs.grad) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["FSDP2", "DDP"])
def test_tokens_stay_packed_between_graphs(pool, wrapper):
    pool.run(2, _wrapped, wrapper)


@pytest.mark.slow
def test_under_inductor(pool):
    build = functools.partial(causal_lm, num_hidden_layers=1, vocab_size=8192, use_cache=False)
    pool.run(2, _steps, build, {"compiler": "inductor"})
