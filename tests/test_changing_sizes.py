"""Programs over several calls whose sizes change, so that Dynamo makes them symbolic."""

import pytest
import torch
import torch.nn.functional as F
from models import causal_lm, tokens
from oracle import assert_close, attend, cp, recording, results
from ranks import group

import cp_compile


def epoch(program, batches, parameters=(), **options):
    """Each call matches, with no fallback gather and with attention sharded."""
    compiled = cp(program, **options)
    for args, kwargs in batches:
        with recording() as record:
            actual = results(compiled, args, kwargs, parameters)
        assert_close(actual, results(program, args, kwargs, parameters))
        assert {plan.call.group.size for plan in record.attention} == {group().size()}


def _smaller_last_batch(compiler):
    model, batches = causal_lm(num_hidden_layers=1, use_cache=False), []
    for batch, length in ((4, 64), (4, 90), (3, 71)):
        ids = tokens(length, batch)
        mask = (torch.arange(length) < length - 5 * torch.arange(batch)[:, None]).long()
        batches.append(((), {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}))
    epoch(model, batches, dict(model.named_parameters()), compiler=compiler)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_batch_size_and_length_both_change(pool, compiler):
    pool.run(2, _smaller_last_batch, compiler)


def _log_probabilities():
    head = torch.nn.Linear(8, 24)

    def program(x, labels):
        return head(attend(x))[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None]).mean()

    batches = [((torch.randn(b, n, 8), tokens(n, b)), {}) for b, n in ((2, 64), (2, 90), (3, 50))]
    epoch(program, batches, dict(head.named_parameters()))


def test_log_probabilities_stay_sharded(pool):
    pool.run(2, _log_probabilities)


def _chunks():
    def program(x):
        h, length = attend(x), x.shape[2]
        padding = (64 - length % 64) % 64
        k, beta = F.pad(h, (0, 0, 0, padding)), F.pad(h[..., 0], (0, padding))
        k, scaled = (t.reshape(1, 2, -1, 64, 8) for t in (k, k * beta[..., None]))
        return (scaled @ k.mT @ k).reshape(1, 2, -1, 8)[:, :, :length].sum()

    epoch(program, [((torch.randn(1, 2, n, 8, requires_grad=True),), {}) for n in (768, 700, 650)])


@pytest.mark.slow
def test_a_length_padded_and_cut_into_chunks(pool):
    pool.run(2, _chunks)


def _flattened_output():
    head, tail = cp(lambda x: attend(x)[:, 1:].flatten(0, 1)), cp(lambda rows: rows.square().mean())
    for batch, length in ((2, 30), (3, 41), (4, 33)):
        x = torch.randn(batch, length, 8, requires_grad=True)
        assert isinstance(head(x), cp_compile.ShardedTensor)
        with torch.compiler.set_stance("fail_on_recompile" if batch == 4 else "default"):
            actual = results(lambda x: tail(head(x)), (x,))
        assert_close(actual, results(lambda x: attend(x)[:, 1:].square().mean(), (x,)))


def test_a_flattened_batch_of_changing_size_leaves_a_graph_sharded(pool):
    pool.run(2, _flattened_output)


def _grids():
    """A side that comes from a float's root, and a grid with only two rows for each rank."""
    convolution = torch.nn.Conv2d(3, 8, 1)

    def program(pictures):
        tokens = attend(convolution(pictures).flatten(2).mT)
        side = int(tokens.shape[1] ** 0.5)
        return tokens.unflatten(1, (side, side)).sin()

    batches = [((torch.randn(2, 3, side, side),), {}) for side in (6, 4, 5)]
    epoch(program, batches, dict(convolution.named_parameters()))


def test_a_grid_of_changing_size(pool):
    pool.run(2, _grids)


def _rolling_cache():
    def program(x, cache, filled):
        start = min(filled, 74)
        cache[:, :, 37:start] = cache[:, :, 74:].clone()
        cache[:, :, start : start + 37] = x * 2
        return F.scaled_dot_product_attention(x, cache[:, :, : start + 37], cache[:, :, : start + 37]), cache

    epoch(program, [((torch.randn(1, 2, 37, 8), torch.randn(1, 2, 111, 8), n), {}) for n in (111, 148)], strict=False)


def test_a_cache_written_at_symbolic_bounds(pool):
    pool.run(2, _rolling_cache)


def _marked_range():
    def program(x):
        return attend(x).square().mean()

    compiled = cp(program)
    for length in (100, 131):
        x = torch.randn(1, 2, length, 8)
        torch._dynamo.mark_dynamic(x, 2, min=64, max=4096)
        with recording() as record:
            torch.testing.assert_close(compiled(x), program(x))
        assert record.attention[0].call.group.size == 2


def test_a_length_marked_dynamic_with_a_range(pool):
    pool.run(2, _marked_range)


def _flattened_after_a_break():
    def program(x, w):
        hidden = F.scaled_dot_product_attention(x, x, x)
        torch._dynamo.graph_break()
        return (hidden.flatten(0, 1) @ w).view(hidden.shape) * 2

    compiled = cp(program, fullgraph=False)
    for size in [(1, 41), (2, 54)]:
        args = torch.randn(*size, 8, requires_grad=True), torch.randn(8, 8)
        assert_close(results(compiled, args), results(program, args))


def test_a_sharded_input_is_flattened_once_its_batch_size_changes(pool):
    pool.run(2, _flattened_after_a_break)
