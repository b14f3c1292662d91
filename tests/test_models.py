"""Whole models against one device."""

import pytest
import torch
from models import GPT, causal_lm, tokens
from oracle import check


def _model(name, length, training, **options):
    ids = tokens(length)
    with torch.set_grad_enabled(training):
        if name == "llama":
            record = check(
                causal_lm(num_hidden_layers=1).train(training), kwargs={"input_ids": ids, "labels": ids}, **options
            )
        else:
            record = check(GPT(layers=1).train(training), ids, ids.roll(-1, 1), **options)
    return [plan.cost.schedule.strategy for plan in record.attention]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["llama", "gpt"])
def test_matches_at_a_prime_length(pool, name, ranks):
    training = (ranks % 2 == 0) == (name == "gpt")  # every pair of settings meets
    strategy = ("ring", "all_gather")[(ranks > 2) == (name == "gpt")]
    for used in pool.run(ranks, _model, name, 53, training, strategy=strategy):
        assert ranks == 1 or used == [strategy]
