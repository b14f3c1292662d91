"""The peak that ``explain`` predicts, beside the memory that real ranks take."""

import copy
import functools

import harness
import memory
import one_node
import pytest
import recipes
import torch
from conftest import running
from memory_plans import noting_calls
from models import GPT, tokens
from oracle import exhaustive
from torch.distributed.fsdp import fully_shard

from cp_compile import MemoryBudgetError, explain, prepare
from cp_compile.ir.footprint import SAVE

CPU, GIB = torch.device("cpu"), 1 << 30


def _measured(family, has_budget):
    model, inputs = memory.model_of(family, CPU, num_hidden_layers=2), recipes.batch(1024, CPU, rows=24)
    budget = memory.memory_of(model, inputs).least_budget() if has_budget else None
    report = memory.memory_of(model, inputs, memory_budget=budget)
    found, peak = memory.measured(memory.holding_outputs(model, memory_budget=budget, kernel="aten"), inputs, CPU)
    predicted = report.peak(optimizer_states=0) - memory.weight_bytes(model)
    assert predicted == pytest.approx(peak, rel=0.1)
    assert not has_budget or (report.plan.offloaded and peak - (predicted - report.activations) <= budget)
    harness.assert_same(found, recipes.whole_batch(model)(*inputs))


@pytest.fixture
def fresh():
    """Ranks whose heaps no other test has used."""
    yield from running(2, "gloo")


@pytest.mark.slow
@pytest.mark.parametrize("case", [("Llama", True), exhaustive(("Llama", False)), exhaustive(("Mixtral", True))])
@pytest.mark.exhaustive
def test_the_prediction_holds_under_inductor(fresh, case):
    fresh.run(2, _measured, *case, timeout=600)


def _a_graph_for_each_layer():
    reference = memory.model_of("Llama", CPU, num_hidden_layers=6)
    model, budget = copy.deepcopy(reference), 200 << 20
    for module in (*model.model.layers, model):
        fully_shard(module)
    prepare(model, strict=True, share_prefixes=False, kernel="aten", memory_budget=budget)
    ids, _ = recipes.batch(1024, CPU, rows=24)

    def step():
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()

    with noting_calls() as calls:
        _, peak = memory.measured(step, (), CPU)
    assert any(plan.offloaded for _, plan in calls)
    assert peak - memory.weight_bytes(reference) <= budget, peak  # which stand for what FSDP2 has gathered
    reference(input_ids=ids, labels=ids).loss.backward()
    harness.assert_same([x.grad.full_tensor() for x in model.parameters()], [x.grad for x in reference.parameters()])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_step_under_fsdp2_keeps_to_its_budget(fresh):
    fresh.run(2, _a_graph_for_each_layer, timeout=900)


@pytest.mark.slow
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
