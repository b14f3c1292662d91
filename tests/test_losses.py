"""Losses over a sharded sequence."""

import pytest
import torch
import torch.nn.functional as F
from models import GPT, causal_lm, tokens
from oracle import check, cp, recording

import cp_compile


class WithLoss(torch.nn.Module):
    def __init__(self, loss, **config):
        super().__init__()
        self.model, self.loss = GPT(layers=1, **config), loss

    def forward(self, ids, labels):
        return self.loss(self.model(ids), labels)


def _shifted_labels(how):
    def pad(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())

    def cut(logits, labels):
        return F.cross_entropy(logits[:, :-1].reshape(-1, 24), labels[:, 1:].reshape(-1))

    def transposed(logits, labels):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)

    ids = tokens(29)
    check(WithLoss({"pad": pad, "cut": cut, "transposed": transposed}[how]), ids, ids)


@pytest.mark.parametrize("how", ["pad", "cut", "transposed"])
def test_labels_shifted_inside_the_model(pool, how):
    pool.run(3, _shifted_labels, how)


def _uneven_targets(reduction):
    weight = torch.rand(8)
    model = WithLoss(
        lambda logits, labels: F.cross_entropy(logits.view(-1, 8), labels.view(-1), weight, reduction=reduction),
        vocabulary=8,
        width=8,
    )
    labels = torch.full((8, 8), -100)
    labels[0, 0], labels[3, 2:6] = 1, torch.tensor([2, 3, 3, 7])  # rank 0 holds tokens 0, 1, 6 and 7
    check(model, tokens(8, 8, 8), labels)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_uneven_targets_with_class_weights_and_equal_sizes(pool, reduction):
    pool.run(2, _uneven_targets, reduction)


def _mostly_ignored():
    ids = tokens(16, batch=1)
    labels = ids.masked_fill(torch.arange(16) < 12, -100)
    check(causal_lm(num_hidden_layers=1), kwargs={"input_ids": ids, "labels": labels})


def test_ranks_with_no_target(pool):
    pool.run(4, _mostly_ignored)


def _modes():
    model, ids = causal_lm(num_hidden_layers=1), tokens(23)
    compiled, losses = cp(model), [model(ids, labels=ids).loss.item()]
    for training, gradients in ((True, True), (False, True), (False, False)):
        model.train(training)
        with torch.set_grad_enabled(gradients), recording() as record:
            losses.append(compiled(ids, labels=ids).loss.item())
        assert record.attention[0].call.group.size == 2
    return losses


@pytest.mark.slow
def test_one_loss_in_train_eval_and_no_grad(pool):
    first, second = pool.run(2, _modes)
    assert first == second == pytest.approx([first[0]] * 4, rel=1e-6)


def _largest_allocation():
    model, ids = causal_lm(vocab_size=32_000, num_hidden_layers=1), tokens(128, batch=1)
    compiled = cp(model)
    compiled(ids, labels=ids).loss.backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        output = compiled(ids, labels=ids)
        output.loss.backward()
    assert isinstance(output.logits, cp_compile.ShardedTensor)
    return max(event.nbytes() for event in profile.profiler.kineto_results.events())


def test_whole_logits_are_never_allocated(pool):
    assert pool.run(2, _largest_allocation) == [128 * 32_000 * 4 // 2] * 2
