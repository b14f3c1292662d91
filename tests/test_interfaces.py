"""The decorator, ``config`` and the environment."""

import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import Block
from oracle import assert_close, check, cp, qkv, recording, results
from ranks import group
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from cp_compile import config, context_parallel


def strategies(record):
    assert all(plan.call.group.size == group().size() for plan in record.attention)
    return [plan.cost.schedule.strategy for plan in record.attention]


def used(program, *args):
    with recording() as record:
        program(*args)
    return strategies(record)


def _alone(form):
    class Custom(Block):
        pass

    block, x, decorate = (
        Custom(8, 2),
        torch.randn(2, 19, 8, requires_grad=True),
        context_parallel(strategy="all_to_all", compiler="eager"),
    )
    expected, keys = results(block, (x,), None, dict(block.named_parameters())), list(block.state_dict())
    if form == "class":
        assert decorate(Custom) is Custom
    if form == "instance":
        original, block = block, copy.deepcopy(decorate(block))
        torch.nn.init.zeros_(original.qkv.weight)  # the copy must not run the original
    program = decorate(lambda x: block(x)) if form == "function" else block
    with recording() as record:
        assert_close(results(program, (x,), None, dict(block.named_parameters())), expected)
    assert list(block.state_dict()) == keys
    return strategies(record)


@pytest.mark.parametrize("form", ["class", "instance", "function"])
def test_the_decorator_alone_compiles_its_region(pool, form):
    assert pool.run(2, _alone, form) == [["all_to_all"]] * 2


class Layers(torch.nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.blocks, self.checkpointed = torch.nn.ModuleList(Block(8, 2) for _ in range(3)), checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def _inside(checkpointed):
    model = Layers(checkpointed)
    plain = copy.deepcopy(model)
    for theirs, ours in zip(plain.modules(), model.modules()):
        theirs._parameters = ours._parameters
    context_parallel(strategy="all_to_all")(model.blocks[0])
    context_parallel(strategy="ring")(context_parallel(strategy="hybrid")(model.blocks[1]))
    counters.clear()
    record = check(model, torch.randn(2, 19, 8), reference=plain, strategy="all_gather")
    assert counters["stats"]["unique_graphs"] == 1
    return strategies(record)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_of_one_graph_use_their_own_strategies(pool, checkpointed):
    assert pool.run(2, _inside, checkpointed)[0] == ["all_to_all", "hybrid", "all_gather"]


def _graph_break():
    @context_parallel(strategy="all_to_all")
    def region(q, k, v):
        q = F.scaled_dot_product_attention(q, k, v)
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(q, k, v)

    def model(q, k, v):
        return F.scaled_dot_product_attention(region(q, k, v), k, v)

    with recording() as record:
        cp(model, fullgraph=False, strategy="all_gather", kernel="aten")(*qkv(19))
    assert {plan.call.spec.kernel for plan in record.attention} == {"aten"}
    return strategies(record)


def test_a_graph_break_keeps_both_sets_of_options(pool):
    assert pool.run(2, _graph_break)[0] == ["all_to_all", "all_to_all", "all_gather"]


def _many_regions():
    functions = []
    for number in range(4):
        exec(f"def attend(x): return F.scaled_dot_product_attention(x, x, x) + {number}", scope := {"F": F})
        functions.append(cp(context_parallel(strategy="ring")(scope["attend"])))
    with torch._dynamo.config.patch(recompile_limit=2):
        return [used(function, qkv(19)[0]) for function in functions]


def test_regions_do_not_share_a_recompile_limit(pool):
    assert pool.run(2, _many_regions)[0] == [["ring"]] * 4


def _precedence():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    inputs, compiled, seen = qkv(19), cp(attend), []
    with mock.patch.dict(os.environ, CP_COMPILE_STRATEGY="All_Gather"):
        seen += used(compiled, *inputs)
        with config.patch(strategy="all_to_all"):
            seen += used(compiled, *inputs)
            config.strategy = "hybrid"
            seen += used(compiled, *inputs)
            seen += used(cp(attend, strategy="ring"), *inputs)
            seen += used(cp(context_parallel(attend, strategy="all_gather"), strategy="ring"), *inputs)
        counters.clear()
        seen += used(compiled, *inputs)
    assert not counters["stats"]["unique_graphs"]
    return seen


def test_a_changed_setting_takes_effect_on_the_next_call(pool):
    assert pool.run(2, _precedence)[0] == ["all_gather", "all_to_all", "hybrid", "ring", "all_gather", "all_gather"]


def test_bad_settings_fail_where_they_are_given():
    with pytest.raises(ValueError, match="'ring'"):
        config.strategy = "star"
    with pytest.raises(AttributeError, match="Did you mean 'strict'"):
        config.strickt = True
    with pytest.raises(ValueError, match="no option 'stratgy'"):
        context_parallel(stratgy="ring")
    with pytest.raises(TypeError, match="decorates"):
        context_parallel("ring")
    with mock.patch.dict(os.environ, CP_COMPILE_STRICT="perhaps"), pytest.raises(ValueError, match="CP_COMPILE_STRICT"):
        config.strict  # noqa: B018
    assert config.strategy == "auto"


#: A process of its own, so that it sees torch from before our import.
LEAVES_NO_TRACE = """
import threading, torch, torch._dynamo, torch._inductor.compile_fx, torch.nn.functional as F

def state():
    owners = torch, F, torch.nn.Module, torch.Tensor, torch.autograd, torch.distributed, torch.utils.checkpoint
    functions = {(owner, name): x for owner in owners for name, x in vars(owner).items() if callable(x)}
    return functions, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()

def attend(x):
    states.append(torch.compiler.disable(state)())
    return F.scaled_dot_product_attention(x, x, x)

x, states = torch.randn(1, 2, 19, 8, requires_grad=True), []
torch.compile(attend, backend="aot_eager")(x).sum().backward()  # which patches what Dynamo patches
before, threads = state(), set(threading.enumerate())
torch.compiler.reset()

import cp_compile

cp_compile.context_parallel(attend, compiler="eager")(x).sum().backward()
assert states[1] == states[0] and state() == before
assert set(threading.enumerate()) <= threads, threading.enumerate()
"""


@pytest.mark.slow
def test_one_process_patches_nothing_in_torch_and_starts_no_thread():
    subprocess.run([sys.executable, "-c", LEAVES_NO_TRACE], check=True, timeout=200)
