"""Heads and losses run in chunks: the results are the same, and no rank holds its logits."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import Block, Clipped, causal_lm, tokens
from oracle import assert_close, check, cp, recording, relative_error
from ranks import group
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import cp_compile
from cp_compile import ops
from cp_compile.ops import chunked

VOCABULARY = 67


@contextlib.contextmanager
def small_chunks():
    with (
        mock.patch.multiple("cp_compile.passes.memory.logits", NARROWEST=50, FEWEST=1),
        mock.patch.object(chunked, "CPU_ROWS", 9),
    ):
        yield


def chunked_passes(record):
    """How many ops run in chunks. Only the weights, and their gradients, may be as wide as the vocabulary."""
    assert all(set(shape) <= {1, 8, 16, VOCABULARY} for shape in record.shapes() if VOCABULARY in shape)
    return sum(node.target is ops.by_rows for node in record.graphs[-1].nodes)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


#: Each loss, with the number of passes over the logits that it takes.
LOSSES = {
    "shifted": (lambda x, y: entropy(x.float()[:, :-1], y[:, 1:]), 1),
    "capped, smoothed": (lambda x, y: entropy(3 * torch.tanh(x / 3), y, label_smoothing=0.1, ignore_index=5), 1),
    "z-loss, accuracy": (lambda x, y: (entropy(x, y) + x.logsumexp(-1).square().mean(), x.argmax(-1)), 1),
    "per token": (lambda x, y: x.log_softmax(-1).gather(-1, y[..., None]), 2),
    "clipped gradient": (lambda x, y: entropy(Clipped.apply(x), y), 2),
}


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.block, self.head, self.loss = Block(8, 2), nn.Linear(8, VOCABULARY), loss

    def forward(self, x, labels):
        return self.loss(self.head(self.block(x)), labels)


def _loss(name, length, options):
    loss, passes = LOSSES[name]
    with small_chunks():
        record = check(Model(loss), torch.randn(2, length, 8), tokens(length, vocabulary=VOCABULARY), **options)
    assert chunked_passes(record) == passes


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_runs_in_chunks(pool, name):
    pool.run(2, _loss, name, 23, {"dynamic": name == "shifted"})


def writes_to_a_copy(x, y):
    shifted = x[:, :-1]
    copied = shifted.contiguous()
    copied /= 2
    return entropy(copied, y[:, 1:]) + shifted.logsumexp(-1).mean()


def test_a_copy_of_sliced_logits_stays_a_copy(pool):
    pool.run(2, _copy)


def _copy():
    with small_chunks():
        check(Model(writes_to_a_copy), torch.randn(2, 23, 8), tokens(23))


def _unchunked(loss):
    """With as many rows on a rank as the vocabulary has entries, so that sizes tell nothing.

    The gradients of a softmax's maximum nearly cancel, so float32 would measure the processor's rounding.
    """
    model = Model({"over tokens": lambda x, y: x.flatten(0, 1).softmax(0).amax(), "plain": entropy}[loss]).double()
    inputs = torch.randn(1, 2 * VOCABULARY, 8).double(), tokens(2 * VOCABULARY, batch=1)
    with small_chunks():
        check(model, *inputs, tolerance=1e-12)


@pytest.mark.parametrize("loss", ["over tokens", "plain"])
def test_rows_are_never_taken_for_columns(pool, loss):
    pool.run(2, _unchunked, loss)


def _returned_logits():
    model = causal_lm(vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False, tie_word_embeddings=True)
    ids, reference = tokens(37, vocabulary=VOCABULARY), copy.deepcopy(model)
    with small_chunks():
        assert chunked_passes(check(model, kwargs={"input_ids": ids, "labels": ids})) == 1
        out = cp(model)(input_ids=ids, labels=ids)
    out.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert "data" not in vars(out.logits._contents)  # nothing has computed them
    assert_close({"logits": cp_compile.full(out.logits)}, {"logits": reference(ids).logits})


def test_returned_logits_wait_until_they_are_read(pool):
    pool.run(2, _returned_logits)


def _kept_logits(update):
    model = causal_lm(vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False)
    ids, weight = tokens(37, vocabulary=VOCABULARY), model.lm_head.weight
    expected, optimizer = model(ids).logits.detach(), torch.optim.SGD(model.parameters(), 1.0, fused=True)
    with small_chunks():
        compiled, copied = cp(model), []
        compiled(input_ids=ids, labels=ids).loss.backward()
        with mock.patch.object(torch.Tensor, "clone", lambda x, **how: copied.append(x.shape) or torch.clone(x, **how)):
            compiled(input_ids=ids, labels=ids).loss.backward()
            out = compiled(input_ids=ids, labels=ids)
    assert copied and weight.shape not in copied
    if update == "by an optimizer":
        optimizer.step()
    elif update == "by hand, after the backward pass":
        out.loss.backward()
        weight.data -= weight.grad
    else:
        weight.data.zero_()
        with pytest.raises(RuntimeError, match="Read them before"):
            out.logits.local  # noqa: B018
        return
    assert_close({"logits": cp_compile.full(out.logits).detach()}, {"logits": expected})


@pytest.mark.parametrize("update", ["by an optimizer", "by hand, after the backward pass", "out of sight"])
def test_the_heads_weight_is_copied_only_for_logits_that_outlive_it(pool, update):
    pool.run(2, _kept_logits, update)


def _frozen_body():
    model = Model(lambda x, y: (entropy(x, y), x))
    model.block.requires_grad_(False)
    with small_chunks():
        assert chunked_passes(check(model, torch.randn(2, 23, 8), tokens(23, vocabulary=VOCABULARY))) == 1


def test_only_the_head_trains(pool):
    pool.run(2, _frozen_body)


def _freed_weight(reshards):
    model = causal_lm(vocab_size=VOCABULARY, num_hidden_layers=1, use_cache=False)
    ids = tokens(37, vocabulary=VOCABULARY)
    expected = model(ids).logits.detach()
    fully_shard(model, mesh=DeviceMesh.from_group(group(), "cpu"), reshard_after_forward=reshards)
    with small_chunks():
        out = cp(model, fullgraph=False)(input_ids=ids, labels=ids)
    out.loss.backward()
    assert "data" not in vars(out.logits._contents)
    assert_close({"logits": cp_compile.full(out.logits).detach()}, {"logits": expected})


@pytest.mark.parametrize("reshards", [False, True])
def test_logits_outlive_a_weight_that_fsdp2_frees(pool, reshards):
    pool.run(2, _freed_weight, reshards)


def _autocast():
    model = Model(lambda x, y: (entropy(x.float(), y), x))
    inputs = torch.randn(2, 45, 8), tokens(45, vocabulary=VOCABULARY)

    def gradient(program, enabled=True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss, logits = program(*inputs)
        assert logits.dtype == (torch.bfloat16 if enabled else torch.float32)
        return torch.autograd.grad(3 * loss, model.head.weight)[0]

    exact = gradient(model, False)
    with small_chunks(), recording() as record:
        assert relative_error(gradient(cp(model)), exact) < 2 * relative_error(gradient(model), exact)
    assert record.attention[0].call.group.size == group().size()
    assert chunked_passes(record) == 1


def test_chunks_under_autocast(pool):
    pool.run(2, _autocast)


def _chosen(x, y):
    return x.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]


#: Each loss, and for each of its passes whether that computes the ignored tokens.
IGNORING = {
    "ignore_index": (entropy, [False]),
    "masked for each token": (lambda x, y: _chosen(x, y).masked_fill(y < 0, 0), [False, False]),
    "masked late": (lambda x, y: _chosen(x, y).exp() * (y >= 0), [True, False]),
    "a z-loss on all": (lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(), [True]),
}


def _ignoring(name):
    loss, computes_all = IGNORING[name]
    x, labels = torch.randn(2, 120, 8), tokens(120, vocabulary=VOCABULARY)
    labels[:, :100] = -100  # the others are all on rank 0
    with small_chunks(), mock.patch.object(chunked, "_in_chunks", wraps=chunked._in_chunks) as runs:
        check(Model(loss), x, labels)
    counts = [len(call.args[0][0]) for call in runs.call_args_list]
    assert len(counts) == len(computes_all), counts
    assert all(count == 80 if is_all else count <= 15 for count, is_all in zip(counts, computes_all)), counts


@pytest.mark.parametrize("name", IGNORING)
def test_ignored_tokens_are_skipped_and_the_others_shared_evenly(pool, name):
    pool.run(3, _ignoring, name)


def _ignored_nan():
    head, x, labels = nn.Linear(8, VOCABULARY), torch.randn(2, 23, 8), tokens(23, vocabulary=VOCABULARY)
    x[1, 5], labels[:, :15] = torch.nan, -100
    with small_chunks():
        loss = cp(lambda x: entropy(head(x), labels))(cp_compile.shard(x, 1))
    assert loss.isfinite() and torch.autograd.grad(loss, head.bias)[0].isnan().all()


def test_an_ignored_token_still_spreads_its_nan(pool):
    pool.run(2, _ignored_nan)


def _symbolic_width():
    model = Model(lambda x, chosen: x.log_softmax(-1).gather(-1, chosen).sum())
    with small_chunks():
        record = check(
            model, torch.randn(2, 41, 8), torch.randint(VOCABULARY, (2, 41, 5)), dynamic=True, compiler="inductor"
        )
    assert chunked_passes(record) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_symbolic_number_of_targets_for_each_token(pool):
    pool.run(2, _symbolic_width)
