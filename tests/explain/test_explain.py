import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from models import causal_lm, tokens
from oracle import cp, qkv, recording, slow
from ranks import group
from test_backend import sorts_the_sequence

from cp_compile import explain

#: For the forward pass, for its mask and for the backward pass, each rank sends each other one a header.
HEADER_BYTES = 3 * 40


class Model(torch.nn.Module):
    """Every kind of collective."""

    def __init__(self):
        super().__init__()
        self.llama = causal_lm(num_hidden_layers=1)

    def forward(self, ids, positions):
        logits = self.llama(ids, position_ids=positions, use_cache=False).logits
        return (logits[:, 1:] * logits[:, :-1]).cumsum(1).roll(3, 1).softmax(1).sort(dim=1).values[:, :5].mean()


def _bytes(strategy):
    model, index = Model(), torch.arange(400)
    inputs = tokens(700), torch.cat([index, index[:300]]).expand(2, -1)
    options = {"strategy": strategy, "strict": False, "ranks_per_node": 2}
    report = explain(model, *inputs, world_size=group().size(), options=options)
    with recording() as record:
        cp(model, **options)(*inputs).backward()
    assert record.bytes_sent - HEADER_BYTES * (group().size() - 1) == report.bytes_sent[group().rank()]
    assert record.bytes_reduced == report.reduced_bytes
    assert [call.strategy.split(",")[0] for call in report.attention] == [
        plan.cost.schedule.strategy for plan in record.attention
    ]


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 2), slow("hybrid", 4)])
def test_byte_counts_are_those_of_a_real_run(pool, strategy, ranks):
    pool.run(ranks, _bytes, strategy)


@pytest.mark.slow
def test_a_meta_model_with_a_million_tokens():
    length = 2**20
    with torch.device("meta"):
        model = causal_lm("Mistral", sliding_window=4096, use_cache=False)
    ids = tokens(length, batch=1)
    report = explain(model, ids, labels=ids, world_size=64)
    first, second = report.attention
    assert first == second and "sdpa_attention.py" in first.source
    assert 4096 / length < first.density < 2 * 4096 / length
    assert first.imbalance < 1.1 and not report.fallbacks
    assert 16 * 4 < report.activation_bytes / (length // 64) < 16 * 4 * 50
    assert all(words in str(report) for words in ("64 ranks", first.strategy, "modelled", "4096"))


def test_fallbacks_come_with_their_line_and_cost():
    report = explain(sorts_the_sequence, *qkv(64), world_size=4)
    fallback = report.fallbacks[0]
    assert "out.flatten().sort()" in fallback.source and fallback.bytes == 2 * 4 * 64 * 8 * 4
    assert fallback.source in str(report)


def test_graph_breaks_and_repeated_calls():
    def program(q, k, v):
        visible = torch.arange(q.shape[2]) < 256
        out = F.scaled_dot_product_attention(q, k, v)
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(out, k, v, visible[None])

    with torch._dynamo.config.patch(recompile_limit=1):
        for ranks in (1, 2, 4):
            assert [call.density for call in explain(program, *qkv(1024), world_size=ranks).attention] == [1, 0.25]


def test_the_tile_map(tmp_path):
    report = explain(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *qkv(512),
        world_size=2,
        options={"strategy": "ring"},
    )
    assert report.attention[0].tile_map().tolist() == [[0, -1, -1, -1], [1, 1, -1, -1], [1, 1, 1, -1], [0, 0, 0, 0]]
    report.plot().savefig(tmp_path / "tiles.png")
    assert (tmp_path / "tiles.png").stat().st_size > 1000


def test_bad_world_size():
    with pytest.raises(ValueError, match="positive whole number"):
        explain(torch.nn.Identity(), torch.ones(1), world_size=0)


@pytest.mark.slow
def test_each_pass_shows_in_torch_logs():
    script = "import torch, cp_compile; x = torch.ones(1, 1, 16, 4)\n"
    script += "cp_compile.explain(torch.nn.functional.scaled_dot_product_attention, x, x, x, world_size=2)"
    environment = os.environ | {"TORCH_LOGS": "+cp_compile"}
    log = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    ).stderr
    assert all(f"after {name}:" in log for name in ("capture", "lift_masks", "propagate", "partition")), log
