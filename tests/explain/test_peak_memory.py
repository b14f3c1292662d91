"""The peak that ``explain`` predicts, beside the memory that real ranks take."""

import functools

import harness
import memory
import one_node
import pytest
import recipes
import torch
from models import GPT, tokens
from oracle import exhaustive
from ranks import Pool

from cp_compile import MemoryBudgetError, explain
from cp_compile.ir.footprint import SAVE

CPU, GIB = torch.device("cpu"), 1 << 30


def _measured(family, has_budget):
    model, inputs = memory.model_of(family, CPU, num_hidden_layers=2), recipes.batch(2048, CPU, rows=12)
    budget = memory.memory_of(model, inputs).least_budget() if has_budget else None
    report = memory.memory_of(model, inputs, memory_budget=budget)
    found, peak = memory.measured(memory.holding_outputs(model, memory_budget=budget, kernel="aten"), inputs, CPU)
    predicted = report.peak(optimizer_states=0) - memory.weight_bytes(model)
    assert predicted == pytest.approx(peak, rel=0.1)
    assert not has_budget or (report.plan.offloaded and peak - (predicted - report.activations) <= budget)
    harness.assert_same(found, recipes.whole_batch(model)(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("case", [("Llama", True), exhaustive(("Llama", False)), exhaustive(("Mixtral", True))])
def test_the_prediction_holds_under_inductor(case):
    pool = Pool(2)
    try:
        pool.run(2, _measured, *case, timeout=600)
    finally:
        pool.close()


def test_the_longest_sequence_meets_the_budget_and_a_longer_one_does_not():
    with torch.device("meta"):
        model = GPT(width=64, heads=4, layers=1, context=1 << 20)

    def memory_at(length, **options):
        ids = tokens(length, batch=1)
        return explain(model, ids, ids, world_size=4, options=options).memory

    short, budget = memory_at(1024), 50 << 20
    assert short.plan == SAVE and short.host == 0
    card = budget + short.peak(fsdp=True) - short.activations
    longest = functools.partial(short.longest_sequence, card, fsdp=True)
    assert 1024 < longest(host=0) <= longest()
    assert memory_at(longest() // 8 * 8, memory_budget=budget).activations > 0.85 * budget
    with pytest.raises(MemoryBudgetError):
        memory_at(longest() * 101 // 100, memory_budget=budget)
    assert short.longest_sequence("1KiB") == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_llama_3_8b_fits_five_million_tokens_on_eight_cards():
    found = one_node.memory(one_node.llama_3_8b(), 5_100_000, memory_budget="62GiB")
    assert found.peak(fsdp=True) < 80 * GIB < found.host
