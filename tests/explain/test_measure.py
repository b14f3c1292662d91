"""``measure``, and the warnings for work that every rank repeats."""

import copy
import inspect
from unittest import mock

import pytest
import torch
from models import GPT, causal_lm, tokens
from oracle import assert_close, attend, cp, results
from torch.utils.checkpoint import checkpoint

import cp_compile


def partly_eager(x, weight):
    hidden = cp_compile.full(compiled_attention(x))
    return hidden @ weight


compiled_attention = cp(attend)


def _eager_product():
    x, weight = torch.randn(1, 1, 128, 8), torch.randn(8, 256)
    with cp_compile.measure() as found:
        partly_eager(x.requires_grad_(), weight)
    line = f"{__file__}:{inspect.getsourcelines(partly_eager)[1] + 2}"
    assert found.replicated == {line: 2 * 128 * 8 * 256} and found.gathered_bytes == x.nbytes
    assert found.sharded_share == 0.5 and line in str(found)


def test_eager_work_is_counted_with_its_line(pool):
    pool.run(2, _eager_product)


def _whole_step(compiler):
    model, ids = GPT(vocabulary=67, layers=1), tokens(128)
    compiled = cp(model, compiler=compiler)
    chunked = mock.patch.multiple("cp_compile.passes.memory.logits", NARROWEST=50, FEWEST=1)
    with chunked, cp_compile.measure() as found:
        compiled(ids, ids)[1].backward()
    with cp_compile.measure() as alone:
        model(ids, ids)[1].backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(ids, ids)
    assert (found.sharded_share, alone.sharded_share, found.gathered_bytes) == (1, 0, 0)
    return found.flops.sharded / sum(alone.replicated.values())


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_has_one_devices_flops_all_sharded(pool, compiler):
    for ratio in pool.run(2, _whole_step, compiler):
        assert 0.7 < ratio <= 1  # the eager model's count has the masked half of attention too


def _skipped_attention():
    def program(x):
        return checkpoint(torch.compiler.disable(attend), x, use_reentrant=False).sin()

    with pytest.raises(Exception, match="attention ran outside the compiled graphs"):
        cp(program, fullgraph=False)(torch.randn(1, 2, 16, 8, requires_grad=True))


def test_attention_that_dynamo_skips_is_an_error_under_strict(pool):
    pool.run(2, _skipped_attention)


def _checkpointing(how, lengths):
    model = causal_lm().train()
    model.activation_checkpointing_enable(offload=how == "offload")
    reference = copy.deepcopy(model)
    if how == "offload":
        compiled = cp_compile.prepare(model, compiler="eager", strict=True)
    else:
        compiled = cp(model, fullgraph=False)
    for length in lengths:
        ids = tokens(length)
        with cp_compile.measure() as found:
            actual = results(lambda: compiled(ids, labels=ids).loss, (), None, dict(model.named_parameters()))  # noqa: B023
        expected = results(lambda: reference(ids, labels=ids).loss, (), None, dict(reference.named_parameters()))  # noqa: B023
        assert_close(actual, expected)
        assert found.sharded_share > 0.99, found


def test_transformers_checkpointing_is_sharded_with_no_flag(pool):
    pool.run(2, _checkpointing, "plain", [40])


@pytest.mark.slow
def test_checkpoints_that_offload_are_sharded_after_prepare(world):
    world(_checkpointing, "offload", [40, 51, 45])


class MostlyEager(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Linear(8, 4096)

    def forward(self, x):
        return attend(x).sum() + torch.compiler.disable(self.wide)(x).sum()


def _prepared_and_mostly_eager():
    model, x = cp_compile.prepare(MostlyEager(), compiler="eager", strict=True), torch.randn(1, 32, 8)
    with pytest.raises(cp_compile.FallbackError, match=r"only \d+% of a forward pass was sharded.*test_measure.py"):
        for _ in range(3):
            model(x)


def test_a_prepared_model_reports_a_pass_that_is_mostly_replicated(world):
    world(_prepared_and_mostly_eager)


def test_explain_counts_the_same_and_lists_graph_breaks():
    def program(x, weight):
        hidden = x @ weight
        torch._dynamo.graph_break()
        return attend(x), hidden

    report = cp_compile.explain(program, torch.randn(1, 1, 128, 8), torch.randn(8, 256), world_size=2)
    assert report.sharded_share == 0.5 and "hidden = x @ weight" in str(report)
    (graph_break,) = report.graph_breaks
    assert graph_break.startswith(__file__)
