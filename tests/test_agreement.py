"""Ranks that disagree all raise, and write no gradient."""

import pytest
import torch
import torch.nn.functional as F
from models import GPT, tokens
from oracle import cp
from ranks import group

import cp_compile


def _disagree(what):
    model, ids, is_odd = GPT(layers=1), tokens(24), group().rank() == 1
    labels, program, options = ids.clone(), model, {}
    if what == "data" and is_odd:
        ids[1, 5] = (ids[1, 5] + 1) % 24
    if what == "order" and is_odd:
        ids = ids.flip(0)
    if what in ("length", "short") and is_odd:
        ids = ids[:, : 23 if what == "length" else 3].contiguous()
    if what == "weights" and is_odd:
        model.norm.weight.data[3] += 1e-4
    if what == "settings" and is_odd:
        options = {"strategy": "all_gather"}
    if what == "labels" and is_odd:
        labels = labels.flip(1)
    if what == "seed":
        torch.manual_seed(group().rank())
        program = torch.nn.Sequential(model, torch.nn.Dropout(0.1))
    if what == "later weights":
        with torch.no_grad():
            for _ in range(2):
                program = cp(model)
                program(ids)
            model.norm.weight.add_(0.1) if is_odd else None
    with pytest.raises(cp_compile.RankMismatchError) as error:
        with torch.set_grad_enabled(what != "later weights"):
            logits = cp(program if what != "later weights" else model, **options)(ids)
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    return str(error.value)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("data", ["L['ids']", "different values", "DistributedSampler"]),
        ("order", ["L['ids']", "different values"]),
        ("length", ["L['ids']", "(2, 24)", "(2, 23)"]),
        ("short", ["L['ids']", "(2, 3)"]),
        ("weights", ["norm", "weight", "manual_seed"]),
        ("later weights", ["norm", "weight"]),
        ("settings", ["same settings"]),
        ("labels", ["gradient", "labels"]),
        ("seed", ["generators", "manual_seed"]),
    ],
)
def test_every_rank_raises(pool, what, words):
    first, *others = pool.run(3, _disagree, what)
    assert others == [first] * 2
    assert all(word in first for word in words), first


def _scaled_loss():
    model, ids = GPT(layers=1), tokens(24)
    _, loss = cp(model)(ids, ids)
    with pytest.raises(cp_compile.RankMismatchError, match="gradient"):
        (loss * (1 + group().rank())).backward()
    return model.head.weight.grad


def test_a_loss_scaled_differently_is_caught(pool):
    assert pool.run(2, _scaled_loss) == [None, None]


def _unused_generators():
    model, ids = GPT(layers=1), tokens(24)
    torch.manual_seed(group().rank())
    torch.testing.assert_close(cp(model)(ids, ids)[1], model(ids, ids)[1])


def test_generators_may_differ_if_the_model_draws_nothing(pool):
    pool.run(2, _unused_generators)


def _dropout(compiler):
    def program(x):
        y = F.scaled_dot_product_attention(x, x, x)
        return F.dropout(y * 0 + x, 0.5)

    x = torch.ones(1, 2, 32, 64, requires_grad=True)
    out = cp(program, compiler=compiler)(x)
    out.backward(torch.ones(x.shape))
    local = out.local.detach()
    torch.testing.assert_close(x.grad, cp_compile.full(out))  # the backward pass used the same mask
    return local.tolist(), torch.rand(3).tolist()


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_dropout_differs_across_shards_and_keeps_generators_in_step(pool, compiler):
    (first, next_first), (second, next_second) = pool.run(2, _dropout, compiler)
    kept = torch.tensor([first, second]) > 0
    assert 0.45 < kept.float().mean() < 0.55
    assert 0.45 < (kept[0] == kept[1]).float().mean() < 0.55
    assert next_first == next_second
