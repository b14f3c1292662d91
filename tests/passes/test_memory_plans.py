"""Each level of a memory plan gives one device's results, and holds no wide value in full."""

import functools

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES
from memory_plans import AMPLE, HALF, LEVELS, OFFLOAD, TILE, following
from models import GPT, Block, causal_lm, tokens
from oracle import assert_as_exact, assert_close, attend, check, cp, exhaustive, qkv, recording, results, slow
from programs import mask_data, masked_attention
from rollouts import assert_shared, compare, rollouts
from text_batches import collated
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from cp_compile import ops
from cp_compile.ir.footprint import SAVE

WIDE = 52


def targets(record):
    return [node.target for node in record.graphs[-1].nodes]


def assert_no_wide_activation(record):
    """Only the MLP's weights, and their gradients, are as wide as it is."""
    assert all(set(shape) <= {1, 16, WIDE} for shape in record.shapes() if WIDE in shape)


def _llama(level, ranks):
    model = causal_lm(intermediate_size=WIDE, use_cache=False)
    with following(LEVELS[level]):
        record = check(model, kwargs=collated(tokens(67)), memory_budget=AMPLE, sharded=ranks > 1)
    if level != "half":
        assert_no_wide_activation(record)
    assert (ops.start_offload in targets(record)) == bool(LEVELS[level].offloaded)
    assert {len(plan.head_groups) for plan in record.attention} == {4 if LEVELS[level].is_tiled else 1}


@pytest.mark.parametrize(
    ("level", "ranks"), [("offload", 2), slow("half", 2), slow("recompute", 2), slow("tile", 3), slow("least", 1)]
)
def test_a_llama(pool, level, ranks):
    pool.run(ranks, _llama, level, ranks)


def _fused_projections():
    with following(HALF):
        record = check(GPT(), tokens(53), tokens(53), memory_budget=AMPLE)
    assert ops.by_rows in targets(record) and torch.ops.aten.addmm.default in targets(record)


def test_some_layers_are_saved_and_others_recomputed(pool):
    pool.run(2, _fused_projections)


def _experts(level):
    model = causal_lm("Mixtral", num_local_experts=4, intermediate_size=WIDE, output_router_logits=True)
    with following(LEVELS[level]):
        record = check(model, kwargs=collated(tokens(67)), memory_budget=AMPLE)
    assert level == "half" or not any("grouped_mm" in str(target) for target in targets(record))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["offload", exhaustive("half")])
def test_experts_are_tiled(pool, level):
    pool.run(2, _experts, level)


def _architecture(name, level):
    model, batch = ARCHITECTURES[name]()
    with following(LEVELS[level]):
        record = check(model.eval(), kwargs=batch(2, 101), memory_budget=AMPLE, fullgraph=False, tolerance=2e-5)
    assert any(node.target is ops.by_rows for graph in record.graphs for node in graph.nodes)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("level", ["offload", "half"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(pool, name, level):
    pool.run(2, _architecture, name, level)


def _dropout():
    block, x = Block(8, 2), torch.randn(2, 53, 8, requires_grad=True)
    model, found = nn.Sequential(nn.Dropout(0.3), block, nn.Dropout(0.3), nn.Linear(8, 8)), []
    for plan in (SAVE, OFFLOAD):
        torch.manual_seed(0)
        with following(plan), recording() as record:
            found.append(results(cp(model, memory_budget=AMPLE), [x], None, dict(model.named_parameters())))
    assert_close(*found)
    assert ops.uniform not in targets(record)


def test_tiles_draw_the_same_dropout_masks_again(pool):
    pool.run(2, _dropout)


def _autocast():
    model, batch = causal_lm(use_cache=False), collated(tokens(67))
    parameters = dict(model.named_parameters())
    exact = results(model, (), batch, parameters)
    with following(OFFLOAD):
        plain, ours = (
            results(torch.autocast("cpu")(each), (), batch, parameters)
            for each in (model, cp(model, memory_budget=AMPLE))
        )
    assert_as_exact(ours, plain, exact)


@pytest.mark.slow
def test_autocast(pool):
    pool.run(2, _autocast)


def _checkpointed(saves_products):
    def policy(ctx, op, *args, **kwargs):
        is_saved = saves_products and op is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(8, 2)

        def forward(self, x):
            contexts = functools.partial(create_selective_checkpoint_contexts, policy)
            return checkpoint(self.block, x, use_reentrant=False, context_fn=contexts)

    with following(TILE if saves_products else SAVE):
        record = check(Model(), torch.randn(2, 53, 8), memory_budget=AMPLE)
    assert ops.by_rows in targets(record)
    assert (
        any(shape[-1] == 24 and 8 not in shape and len(shape) == 3 for shape in record.shapes() if shape)
        == saves_products
    )


@pytest.mark.parametrize("saves_products", [False, slow(True)])
def test_the_programs_checkpoints_hold_under_any_plan(pool, saves_products):
    pool.run(2, _checkpointed, saves_products)


def _inference():
    with torch.no_grad(), following(OFFLOAD):
        record = check(causal_lm(intermediate_size=WIDE), tokens(67), memory_budget=AMPLE)
    assert_no_wide_activation(record)
    assert ops.start_offload not in targets(record)


@pytest.mark.slow
def test_inference_is_tiled(pool):
    pool.run(2, _inference)


def _shared_prefixes():
    model = causal_lm(use_cache=False)
    with following(OFFLOAD):
        assert_shared(compare(cp(model, memory_budget=AMPLE), model, kwargs=rollouts(4, 600, 40)))


@pytest.mark.slow
def test_with_shared_prefixes(pool):
    pool.run(2, _shared_prefixes)


def _overwritten_input():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.linear = Block(8, 2), nn.Linear(8, 8)

        def forward(self, x, shift):
            y = self.linear((self.block(x) + shift).sin())
            shift.add_(1)
            return y

    with following(TILE):
        check(Model(), torch.randn(2, 53, 8), torch.randn(8), memory_budget=AMPLE)


def test_nothing_is_computed_again_from_an_input_that_was_overwritten(pool):
    pool.run(2, _overwritten_input)


def _head_groups(strategy, heads, kv_heads, groups):
    def learned_bias(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias.tanh(), enable_gqa=True)

    inputs, bias = qkv(141, heads=heads, kv_heads=kv_heads), torch.randn(heads, 141, 141, requires_grad=True)
    soft_masked = masked_attention(["causal", "left padding", "documents"], "finfo", alibi=True)
    for program, last in ((soft_masked, mask_data(141)), (learned_bias, bias)):
        with following(TILE):
            (plan,) = check(program, *inputs, last, memory_budget=AMPLE, strategy=strategy).attention
        assert len(plan.head_groups) == groups


@pytest.mark.parametrize(
    "case", [("auto", 8, 2, 4), ("all_to_all", 12, 6, 3), slow(("all_gather", 4, 1, 4)), slow(("ring", 7, 7, 7))]
)
@pytest.mark.slow
def test_heads_in_groups(queued, case):
    queued.run(3 if case[0] == "auto" else 4, _head_groups, *case)


def _windows():
    def program(x):
        return attend(attend(x).flatten(0, 1).unflatten(1, (10, 12))).tanh()

    with following(TILE):
        check(program, torch.randn(1, 1, 120, 8, requires_grad=True), memory_budget=AMPLE, sharded=False)


def test_heads_that_are_a_sharded_sequence_are_not_grouped(pool):
    pool.run(2, _windows)


def _symbolic_views():
    block = Block(8, 2)

    def program(x):
        return block(x).view(x.shape[0], x.shape[1] * 2, 4)

    with following(OFFLOAD):
        check(program, torch.randn(2, 53, 8, requires_grad=True), memory_budget=AMPLE, dynamic=True)


def test_a_view_of_a_tiles_result_at_symbolic_sizes(pool):
    pool.run(2, _symbolic_views)
