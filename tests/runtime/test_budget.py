"""The choice of a memory plan, for a step of one graph or of many."""

import copy
import re

import pytest
import torch
from memory_plans import LEAST, TILE, noting_calls, small_tiles
from models import GPT, causal_lm, tokens
from oracle import assert_close, cp, exhaustive, results
from ranks import group
from text_batches import collated
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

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


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_names_the_least_that_can(pool):
    assert len(set(pool.run(2, _least_budget))) == 1


def _changing_lengths():
    model, budget, plans = GPT(layers=3, context=900), 900_000, []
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


def _by_blocks(budget, is_checkpointed=False):
    model, ids = GPT(layers=6), tokens(150)
    blocks = [cp(block, memory_budget=budget) for block in model.blocks]

    def program(ids):
        x = model.embedding(ids) + model.position.weight[: ids.shape[1]]
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)
        return model.head(model.norm(x))

    with small_tiles():
        steps = [step(program, model, ids)[:6] for _ in range(3)]
    assert all(MARGIN * peak(calls) <= budget for calls in steps)
    assert {plan for _, plan in steps[0]} <= {TILE, LEAST}
    return {plan for _, plan in steps[-1]}


@pytest.mark.slow
def test_the_graphs_of_a_step_share_the_budget(pool):
    assert pool.run(2, _by_blocks, 10**7)[0] == {SAVE}
    assert any(plan.offloaded for plan in pool.run(2, _by_blocks, 230_000)[0])


@pytest.mark.slow
def test_a_checkpoints_second_run_takes_the_plan_of_the_first(pool):
    pool.run(2, _by_blocks, 380_000, is_checkpointed=True)


def _under_ddp():
    reference, ids = GPT(width=384, heads=4, layers=2), tokens(150)
    model = DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1, process_group=group())
    program, budget = cp(model, fullgraph=False, memory_budget=10**8), 10**8
    reference(ids, ids)[1].backward()
    for expected in (LEAST, SAVE):
        model.zero_grad()
        with noting_calls() as calls:
            program(ids, ids)[1].backward()
        assert len(calls) > 1 and {plan for _, plan in calls} == {expected} and peak(calls) < budget
        assert_close(*({name: x.grad for name, x in each.named_parameters()} for each in (model.module, reference)))


@pytest.mark.slow
def test_under_ddp(pool):
    pool.run(2, _under_ddp)


def _under_fsdp(is_checkpointed):
    reference = causal_lm(num_hidden_layers=3, use_cache=False)
    model, budget = copy.deepcopy(reference), 200_000
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    for module in (*model.model.layers, model):
        fully_shard(module)
    cp_compile.prepare(model.train(), compiler="eager", strict=True, memory_budget=budget)
    embedded = []
    model.model.embed_tokens.register_forward_hook(torch.compiler.disable(lambda *call: embedded.append(call[-1])))
    for length in (400, 460, 480):
        batch = collated(tokens(length, batch=1))
        with small_tiles(), noting_calls() as calls:
            for each in (model, reference):
                each.zero_grad()
                each(**batch).loss.backward()
        actual = {name: x.grad.full_tensor() for name, x in model.named_parameters()}
        assert_close(actual, {name: x.grad for name, x in reference.named_parameters()})
        assert any(plan.is_tiled for _, plan in calls)
        assert isinstance(embedded.pop(), cp_compile.ShardedTensor)


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [exhaustive(False), True])
@pytest.mark.exhaustive
def test_under_fsdp2(world, is_checkpointed):
    world(_under_fsdp, is_checkpointed)
