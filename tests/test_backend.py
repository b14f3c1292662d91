"""Options, reports, recompiles, caches and memory."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import GPT, causal_lm, tokens
from oracle import assert_close, attend, check, cp, qkv, recording, results
from ranks import group
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

import cp_compile


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stratgy": "ring"}, "Did you mean 'strategy'.*mesh, kernel, outputs, strict, chunk_logits"),
        ({"strategy": "star"}, "'star', but must be one of 'auto', 'ring', 'all_gather'"),
        ({"strict": "maybe"}, "True or False"),
        ({"mesh": 2}, "a process group"),
        ({"latency": -1}, "a positive number"),
    ],
)
def test_bad_options_list_the_good_ones(options, words):
    with pytest.raises(Exception, match=words):
        torch.compile(lambda x: x + 1, backend="cp", options=options)(torch.ones(1))


def test_one_process_needs_no_group_and_takes_inductor_options():
    seen = []
    options = {"strategy": "RING", "max_autotune": False, "joint_custom_pre_pass": seen.append}
    compiled = torch.compile(lambda *x: F.scaled_dot_product_attention(*x), backend="cp", options=options)
    inputs = [x.detach() for x in qkv(9)]
    torch.testing.assert_close(compiled(*inputs), F.scaled_dot_product_attention(*inputs))
    assert "cp_compile.attention" in str(seen[0])


def sorts_the_sequence(q, k, v):
    out = F.scaled_dot_product_attention(q, k, v)
    out = out.flatten().sort().values.view_as(out)
    return F.scaled_dot_product_attention(out, k, v)


def _fallback():
    with pytest.raises(Exception, match="strict=False") as error:
        cp(sorts_the_sequence)(*qkv(16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (16, 17):
            check(sorts_the_sequence, *qkv(length), strict=False)
    return [str(error.value), *(str(x.message) for x in caught if x.category is cp_compile.ShardingWarning)]


def test_a_fallback_is_right_and_reported_once_with_its_line(pool):
    error, warning = pool.run(2, _fallback)[0]
    line = inspect.getsourcelines(sorts_the_sequence)[1] + 2
    place = f"test_backend.py:{line} (out = out.flatten().sort().values.view_as(out))"
    assert place in error and place in warning


def _sharding_stops():
    with pytest.warns(cp_compile.ShardingWarning, match="found no attention"):
        cp(torch.nn.Linear(4, 4))(torch.ones(16, 4))
    compiled = cp(lambda *x: F.scaled_dot_product_attention(*x), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled(*qkv(16))
        with pytest.warns(cp_compile.ShardingWarning, match="recompile limit"):
            compiled(*qkv(17))


def test_says_when_sharding_stops(pool):
    pool.run(2, _sharding_stops)


def _many_compiles():
    compiled = cp(attend, fullgraph=False, dynamic=False)
    with recording() as record:
        for length in range(16, 26):
            compiled(torch.ones(1, 1, length, 4))
    return [plan.call.group.size for plan in record.attention]


def test_sharding_outlasts_dynamos_default_limit(pool):
    assert pool.run(2, _many_compiles) == [[2] * 10] * 2


def _twelve_lengths():
    model = causal_lm(num_hidden_layers=1)
    compiled, parameters = cp(model), dict(model.named_parameters())
    counters.clear()
    for length in (8, 13, 14, 17, 24, 31, 53, 64, 97, 128, 131, 150):
        ids = tokens(length)
        with recording() as record:
            actual = results(compiled, (ids,), {"labels": ids}, parameters)
        assert_close(actual, results(model, (ids,), {"labels": ids}, parameters))
        assert record.attention[0].call.q_layout.size(group().rank()) <= length // 2 + 1
    return counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_twelve_lengths_compile_twice(pool):
    assert pool.run(2, _twelve_lengths) == [2] * 2


def _inductor(name, folder, training, dynamic):
    model, ids = causal_lm(num_hidden_layers=1) if name == "llama" else GPT(layers=1), tokens(53)
    arguments = {"input_ids": ids, "labels": ids} if name == "llama" else {"ids": ids, "targets": ids}
    hits = []
    with temporary_cache_dir(folder), torch.set_grad_enabled(training):
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            check(model, kwargs=arguments, compiler="inductor", dynamic=dynamic)
            hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    return hits


@pytest.mark.slow
@pytest.mark.parametrize(("name", "training", "dynamic"), [("llama", True, None), ("gpt", False, True)])
def test_inductor_with_a_cold_and_a_warm_cache_shared_by_the_ranks(pool, tmp_path, name, training, dynamic):
    assert pool.run(2, _inductor, name, str(tmp_path), training, dynamic) == [[0, 1]] * 2


def _saved_bytes(layers, strategy):
    model, ids = causal_lm(num_hidden_layers=layers), tokens(509, batch=1)
    compiled, storages = cp(model, strategy=strategy), {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with recording() as record:
        compiled(ids, labels=ids, use_cache=False)
    record.assert_no_square(509)
    assert record.attention[0].call.kv_heads == 2
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = compiled(ids, labels=ids, use_cache=False)
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
    return output.loss.item(), sum(size for address, size in storages.items() if address not in weights)


@pytest.mark.slow
def test_saved_bytes_shrink_with_the_ranks_and_no_square_is_built(pool):
    ((loss, alone),) = pool.run(1, _saved_bytes, 8, "all_gather")
    for their_loss, saved in pool.run(2, _saved_bytes, 8, "all_gather"):
        assert their_loss == pytest.approx(loss, rel=1e-5)
        assert saved * 2 <= 1.15 * alone


def _order_of_collectives():
    def program(x, weights):
        branches = [F.scaled_dot_product_attention(x @ w, x, x).mean(2, keepdim=True) for w in weights]
        return sum(branch * x for branch in reversed(branches))

    weights = [torch.randn(8, 8, requires_grad=True) for _ in range(3)]
    graph = check(program, qkv(53)[0], weights).graphs[-1]
    calls = [node for node in graph.nodes if str(node.target).startswith("cp_compile.")]
    calls = [node for node in calls if "token" in [x.name for x in node.target._schema.arguments]]
    givers = [node.args[[x.name for x in node.target._schema.arguments].index("token")] for node in calls]
    starts = [
        node
        for node, giver, previous in zip(calls, givers, [None, *calls])
        if not giver or giver.args[0] is not previous
    ]
    return len(calls), len(starts)


def test_collectives_form_one_chain_in_each_pass(pool):
    for collectives, chains in pool.run(2, _order_of_collectives):
        assert collectives > 6 and chains == 2


def _state_dict():
    model, ids = GPT(layers=1), tokens(23)
    expected = copy.deepcopy(torch.compile(model).state_dict())
    compiled = torch.compile(model, backend="cp", options={"compiler": "eager"})
    with recording() as record:
        compiled(ids, ids)[1].backward()
    assert record.attention[0].call.group.size == 2
    assert list(compiled.state_dict()) == list(expected)
    torch.testing.assert_close(compiled.state_dict(), expected, rtol=0, atol=0)


def test_the_state_dict_after_a_step_is_that_of_plain_compile(pool):
    pool.run(2, _state_dict)
