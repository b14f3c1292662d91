"""``prepare`` within the real libraries: a run equals the same script on world / cp processes without us."""

import pytest
import torch
import training_runs as runs
from oracle import assert_as_exact, assert_close, exhaustive, recording
from ranks import Pool, launched

import cp_compile

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}, "save_strategy": "no"}
PACKED = {"packing": True, "max_length": 128, "gradient_accumulation_steps": 1}
#: Each with its function, that function's arguments, and the ranks and `cp` at which `make test-all` runs it.
RUNS = {
    "SFT": (runs.sft, {}, (4, 2)),
    "SFT, packed, LoRA": (runs.sft, PACKED | {"lora": True}, (2, 2)),
    "SFT, FSDP2": (runs.sft, FSDP, (2, 2)),
    "DPO": (runs.dpo, {}, (2, 2)),
    "GRPO": (runs.grpo, {}, (2, 2)),
    "reward modelling": (runs.reward_modelling, {}, None),
    "Trainer, resumed": (runs.trainer, {"resumes": True}, (2, 2)),
    "accelerate": (runs.accelerate_loop, {}, (2, 2)),
    "Lightning": (runs.lightning_module, {}, (2, 2)),
}
WORLDS = [(2, 2), (4, 2), (4, 4)]
CASES = [(name, x) if x == run[2] else exhaustive(name, x) for name, run in RUNS.items() for x in WORLDS]


@pytest.fixture(scope="module")
def launch():
    """Runs a script on a world of so many ranks, as under torchrun."""
    pools = {size: Pool(size) for size in (1, 2, 4)}
    yield lambda size, *args, **kwargs: pools[size].run(size, _launched, *args, timeout=900, **kwargs)
    for pool in pools.values():
        pool.close()


def _launched(script, folder, cp, **kwargs):
    with launched():
        return script(folder, cp, **kwargs)


def tensors(run):
    return {name: torch.tensor(x, dtype=torch.float64) for name, x in run.weights.items()}


def assert_sharded(run, cp):
    """A rank does at most 1.1 / P of the FLOPs, and never gathers logits."""
    assert not [shape for shape in run.gathered_shapes if shape[-1] == len(runs.WORDS)]
    share = run.measurement.sharded_share
    assert share + cp * (1 - share) <= 1.1 and not run.late_compiles, (str(run.measurement), run.late_compiles)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "world"), CASES, ids=str)
def test_a_run_equals_the_one_without_us(launch, tmp_path, name, world):
    (script, arguments, _), (ranks, cp) = RUNS[name], world
    plain = {key: x for key, x in arguments.items() if key not in FSDP}
    expected = launch(ranks // cp, script, tmp_path / "without", None, **plain)[0]
    found = launch(ranks, script, tmp_path / "with", cp, **arguments)
    for run in found:
        assert_close(tensors(run), tensors(expected))
        assert_sharded(run, cp)
        assert name not in ("DPO", "GRPO") or any(x.computed < x.tokens for x in run.measurement.prefixes)
    if arguments.get("resumes"):  # the summary covers the second half alone
        expected.logged.pop(key := next(key for key in expected.logged if key.startswith("train_loss")))
        found[0].logged.pop(key)
    assert found[0].logged == pytest.approx(expected.logged, rel=1e-4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("world", WORLDS, ids=str)
def test_bfloat16_is_as_exact_as_without_us(launch, tmp_path, world):
    ranks, cp = world
    exact, expected = (launch(ranks // cp, runs.sft, tmp_path / str(x), None, bf16=x)[0] for x in (False, True))
    found = launch(ranks, runs.sft, tmp_path / "with", cp, bf16=True)[0]
    assert_as_exact(tensors(found), tensors(expected), tensors(exact))
    assert_sharded(found, cp)


def _bad_calls():
    for target, arguments, words in (
        (torch.nn.Linear(2, 2), {"cp": 3}, "must divide the number of ranks, 4"),
        (torch.nn.Linear(2, 2), {"stratgy": "ring"}, "Did you mean 'strategy'"),
        (lambda x: x, {}, "takes an nn.Module"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            cp_compile.prepare(target, **arguments)


def test_bad_calls_name_the_fix(world):
    world(_bad_calls)


def _generation():
    from models import causal_lm, tokens

    model, ids = causal_lm(num_hidden_layers=1).eval(), tokens(40)
    expected, names = model.generate(ids, max_new_tokens=2), list(model.state_dict())
    assert cp_compile.prepare(model, cp=2, compiler="eager") is model and list(model.state_dict()) == names
    with recording() as record:
        assert model.generate(ids, max_new_tokens=2).equal(expected)
    assert record.attention[0].call.group.size == 2


@pytest.mark.slow
def test_a_prepared_model_generates_sharded(world):
    world(_generation)
