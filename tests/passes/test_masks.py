"""Masks and biases given to ``scaled_dot_product_attention``."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from models import causal_lm, tokens
from oracle import assert_close, check, cp, qkv, recording, results
from programs import MASKS, mask_data, masked_attention
from ranks import group
from torch._dynamo.utils import counters

from cp_compile import full
from cp_compile.kernels.interface import Kind


def _combination(names, form, alibi, length, seed, strategy):
    torch.manual_seed(seed)
    inputs = *qkv(length, kv_heads=2), mask_data(length)
    is_long = length >= 4 * group().size()
    record = check(masked_attention(names, form, alibi), *inputs, strategy=strategy, sharded=is_long)
    if length > 100 and "dense" not in names:
        record.assert_no_square(length)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=10,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    names=st.lists(st.sampled_from(list(MASKS)), min_size=1, max_size=3, unique=True),
    form=st.sampled_from(["bool", "inf", "finfo"]),
    alibi=st.booleans(),
    length=st.integers(2, 900),
    seed=st.integers(0, 99),
    strategy=st.sampled_from(["auto", "ring", "all_gather", "all_to_all"]),
    ranks=st.integers(1, 5),
)
@example(names=["causal", "short window"], form="bool", alibi=False, length=41, seed=0, strategy="ring", ranks=4)
@example(names=["causal", "long window"], form="bool", alibi=False, length=601, seed=0, strategy="ring", ranks=5)
@example(names=["causal", "left padding"], form="bool", alibi=False, length=601, seed=0, strategy="ring", ranks=3)
@example(names=["causal", "left padding"], form="finfo", alibi=False, length=601, seed=0, strategy="ring", ranks=3)
@example(names=["right padding", "dense"], form="bool", alibi=False, length=601, seed=0, strategy="auto", ranks=2)
@pytest.mark.slow
def test_any_combination_matches(pool, names, form, alibi, length, seed, strategy, ranks):
    pool.run(ranks, _combination, names, form, alibi, length, seed, strategy)


def _sparsity(name):
    record = check(
        masked_attention(["causal", name]), *qkv(2048, batch=1, heads=1), mask_data(2048, 1), strategy="ring"
    )
    (plan,) = record.attention
    steps = [step for each in plan.rounds for step in each.pairings]
    return sum(int((step.tiles.kinds != Kind.EMPTY).sum()) for step in steps), int(plan.cost.forward_bytes.sum())


def test_empty_tiles_are_neither_computed_nor_sent(pool):
    tiles, sent = zip(*pool.run(2, _sparsity, "short window"))
    assert sum(tiles) == 16 + 15
    assert sent[0] == 2 * 128 * 2 * 8 * 4  # one tile of K and V at each of two borders
    tiles, _ = zip(*pool.run(2, _sparsity, "dense"))
    assert sum(tiles) == 16 * 17 // 2 - 15


def _new_values():
    program = masked_attention(["causal", "documents", "right padding", "dense"])
    compiled = cp(program)
    counters.clear()
    for _ in range(4):
        inputs = *qkv(300), mask_data(300)
        assert_close(results(compiled, inputs), results(program, inputs))
    return counters["stats"]["unique_graphs"]


def test_new_mask_values_never_recompile(pool):
    assert pool.run(2, _new_values) == [1, 1]


def _documents():
    model, ids = causal_lm(), tokens(16, batch=1)
    positions = torch.cat([torch.arange(n) for n in (5, 8, 3)])[None]
    arguments = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    check(model, kwargs=arguments | {"labels": ids})
    compiled, changed = cp(model), torch.cat([(ids[:, :5] + 1) % 24, ids[:, 5:]], 1)
    before, after = (full(compiled(**arguments | {"input_ids": x}).logits) for x in (ids, changed))
    assert not before[:, :5].allclose(after[:, :5])
    assert before[:, 5:].equal(after[:, 5:])


def test_packed_documents_do_not_see_each_other(pool):
    pool.run(2, _documents)


def _biases(kind, strategy):
    length, index = 150, torch.arange(150)

    def program(q, k, v, weight):
        distance = torch.arange(length)[:, None] - torch.arange(length)
        bias = {
            "dense": lambda: weight,
            "table": lambda: F.embedding(distance.clamp(-8, 8) + 8, weight).permute(2, 0, 1)[None],
            "wrapping table": lambda: weight[:, distance],
            "slopes": lambda: (weight[:, None, None] * distance).masked_fill(distance < 0, -torch.inf),
            "gates": lambda: q[..., :1] - k[..., :1].mT.sigmoid() * weight,
            "computed": lambda: (q @ weight).tanh() @ k.mT,
        }[kind]()
        return F.scaled_dot_product_attention(q, k, v, bias)

    shape = {"dense": (4, length, length), "table": (17, 4), "wrapping table": (4, 2 * len(index)), "slopes": (4,)}
    weight = (0.1 * torch.randn(shape.get(kind, (8, 8) if kind == "computed" else ()))).requires_grad_()
    record = check(program, *qkv(length), weight, strategy=strategy)
    if kind == "computed":
        assert not [shape for shape in record.shapes() if shape[-2:] == (length, length)]
    elif kind != "dense":
        record.assert_no_square(length)


@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
@pytest.mark.parametrize("kind", ["dense", "table", "wrapping table", "slopes", "gates", "computed"])
def test_learned_biases_get_their_gradients(pool, kind, strategy):
    pool.run(2, _biases, kind, strategy)


def _dropout(strategy, kernel):
    length = 48
    q, k, _ = qkv(length, batch=1, heads=2, width=16)
    v = torch.eye(length).repeat(1, 2, 1, 1).requires_grad_()

    def program(q, k, v, replicated):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5), F.dropout(replicated, 0.5)

    with recording() as record:
        out, replicated = cp(program, strategy=strategy, kernel=kernel)(q, k, v, torch.ones(4, 16))
    assert record.attention[0].cost.schedule.strategy == strategy
    kept, upstream = full(out).detach() > 0, torch.randn(out.shape)  # with identity V, out is the weights
    expected = ((q @ k.mT / 4).softmax(-1) * kept * 2) @ v
    torch.testing.assert_close(full(out), expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k, v), upstream) for x in (out, expected)))
    return (out.local > 0).tolist(), replicated.tolist()


@pytest.mark.parametrize(
    ("strategy", "kernel"), [("ring", "auto"), ("all_gather", "auto"), ("all_to_all", "auto"), ("hybrid", "auto")]
)
def test_attention_dropout_reuses_its_mask(pool, strategy, kernel):
    (first, replicated), (second, also_replicated) = pool.run(2, _dropout, strategy, kernel)
    kept = torch.tensor([first, second])
    assert 0.45 < kept.float().mean() < 0.55
    assert 0.45 < (kept[0] == kept[1]).float().mean() < 0.55
    assert replicated == also_replicated


def _shapes(shape):
    record = check(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *qkv(**shape))
    return record.attention[0].cost.forward_bytes.tolist()


def test_a_narrower_value(pool):
    pool.run(3, _shapes, {"length": 37, "kv_heads": 2, "width": 24, "v_width": 16})


def test_short_conditioning_is_not_exchanged(pool):
    assert pool.run(2, _shapes, {"length": 16, "kv_length": 5}) == [[0, 0]] * 2


def _causal_then_bidirectional():
    def program(q, k, v):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, is_causal=True), k, v)

    check(program, *qkv(37, dtype=torch.float64), tolerance=1e-13)


def test_two_masks_in_one_model_in_float64(pool):
    pool.run(3, _causal_then_bidirectional)


def _family(family, config, form):
    length = 211
    model, ids, index = causal_lm(family, **config), tokens(length), torch.arange(length)
    extra = {
        "left": {"attention_mask": (index >= torch.tensor([[0], [140]])).long()},
        "right": {"attention_mask": (index < torch.tensor([[length], [90]])).long()},
        "packed": {"position_ids": torch.cat([index[:60], index[:17], index[:134]]).expand(2, -1), "use_cache": False},
        "plain": {},
    }[form]
    record = check(model, kwargs={"input_ids": ids, "labels": ids, **extra})
    record.assert_no_square(length)
    assert all(plan.call.kv_heads == 2 for plan in record.attention)


@pytest.mark.parametrize(
    ("family", "config", "form"),
    [
        ("Llama", {}, "left"),
        ("Llama", {}, "right"),
        ("Llama", {}, "packed"),
        ("Llama", {"attn_implementation": "eager"}, "left"),
        ("Mistral", {"sliding_window": 50}, "plain"),
        ("Gemma2", {"sliding_window": 50, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"}, "right"),
    ],
)
@pytest.mark.slow
def test_transformers_models_build_no_square(pool, family, config, form):
    pool.run(2, _family, family, config, form)


def _with_triton():
    program = masked_attention(["causal", "left padding"], "finfo", alibi=True)
    check(program, *qkv(45, heads=2, kv_heads=1), mask_data(45), kernel="triton", strategy="all_to_all")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pool's ranks use the CPU, and so the interpreter")
def test_a_lifted_score_function_in_triton(pool):
    pool.run(2, _with_triton)
