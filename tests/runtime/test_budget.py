"""The choice of a memory plan, for a step of one graph or of many."""

import copy
import re

import pytest
import torch.distributed as dist
from architectures import collated
from memory_plans import OFFLOAD, TILE, noting_calls, small_tiles
from models import GPT, causal_lm, tokens
from oracle import assert_close, cp, results, slow
from torch.distributed.fsdp import fully_shard

import cp_compile
from cp_compile.ir.footprint import MARGIN, PLANS, SAVE, Usage
from cp_compile.options import parse


@pytest.mark.parametrize(
    ("given", "expected"),
    [("40GiB", 40 << 30), (" 1.5 gib", 3 << 29), ("2MB", 2_000_000), ("3k", 3000), (4e9, 4 * 10**9), ("77 B", 77)],
)
def test_a_budget_is_a_number_or_a_text(given, expected):
    assert parse({"memory_budget": given}) == {"memory_budget": expected}


@pytest.mark.parametrize("given", [0, -1, 0.5, True, "lots", "GiB", "40 GiBs", "inf", "nan"])
def test_a_bad_budget_names_the_fix(given):
    with pytest.raises(ValueError, match="40GiB"):
        parse({"memory_budget": given})


def step(program, model, *args, **kwargs):
    """The demand and the plan of each call."""
    parameters = dict(model.named_parameters())
    with noting_calls() as calls:
        actual = results(program, args, kwargs, parameters)
    assert_close(actual, results(model, args, kwargs, parameters))
    return calls


def peak(calls):
    return Usage.of_step([demand.usages[plan] for demand, plan in calls]).peak


def _least_budget():
    model, ids = GPT(layers=3), tokens(150)
    with small_tiles():
        with pytest.raises(Exception, match="MemoryBudgetError") as error:
            cp(model, memory_budget="1KiB")(ids, ids)
        least = int(re.search(r"memory_budget=(\d+)", str(error.value))[1])
        with pytest.raises(Exception, match="MemoryBudgetError"):
            cp(model, memory_budget=least - 2)(ids, ids)
        ((_, plan),) = step(cp(model, memory_budget=least), model, ids, ids)
    assert plan.offloaded
    return least


def test_a_budget_that_cannot_be_met_names_the_least_that_can(pool):
    assert len(set(pool.run(2, _least_budget))) == 1


def _changing_lengths():
    model, budget, plans = GPT(layers=3, context=900), 700_000, []
    compiled = cp(model, memory_budget=budget, dynamic=True)
    for length in (60, 500, 61, 503):
        ids = tokens(length)
        with small_tiles():
            ((demand, plan),) = step(compiled, model, ids, ids)
        assert plan == next(x for x in PLANS if MARGIN * demand.usages[x].peak <= budget)
        plans.append(plan)
    assert plans[0] == plans[2] == SAVE != plans[1]
    with pytest.raises(Exception, match="MemoryBudgetError"), small_tiles():
        compiled(tokens(900, 8), tokens(900, 8))


@pytest.mark.slow
def test_the_plan_follows_the_length(pool):
    pool.run(2, _changing_lengths)


def _by_blocks(budget):
    model, ids = GPT(layers=6), tokens(150)
    program = copy.deepcopy(model)
    for mine, theirs in zip(program.modules(), model.modules()):
        mine._parameters = theirs._parameters
    for block in program.blocks:
        block.compile(backend="cp", options={"compiler": "eager", "strict": True, "memory_budget": budget})
    with small_tiles():
        steps = [step(program, model, ids, ids) for _ in range(3)]
    assert all(len(calls) == 6 and MARGIN * peak(calls) <= budget for calls in steps)
    assert {plan for _, plan in steps[0]} <= {TILE, OFFLOAD}
    return {plan for _, plan in steps[-1]}


@pytest.mark.slow
def test_the_graphs_of_a_step_share_the_budget(pool):
    assert pool.run(2, _by_blocks, 10**7)[0] == {SAVE}
    assert all(plan.offloaded for plan in pool.run(2, _by_blocks, 230_000)[0])


def _under_fsdp(is_checkpointed):
    reference = causal_lm(num_hidden_layers=3, use_cache=False)
    model, budget = copy.deepcopy(reference), 200_000
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module)
    cp_compile.prepare(model.train(), compiler="eager", strict=True, memory_budget=budget)
    for length in (200, 230, 240):
        batch = collated(tokens(length))
        with small_tiles(), noting_calls() as calls:
            for each in (model, reference):
                each.zero_grad()
                each(**batch).loss.backward()
        actual = {name: x.grad.full_tensor() for name, x in model.named_parameters()}
        assert_close(actual, {name: x.grad for name, x in reference.named_parameters()})
        assert any(plan.is_tiled for _, plan in calls)
    assert dist.get_world_size() == 4


@pytest.mark.parametrize("is_checkpointed", [slow(False), slow(True)])
def test_under_fsdp2(world, is_checkpointed):
    world(_under_fsdp, is_checkpointed)
