"""Outputs stay packed until they are read, and then behave as the rows would."""

import functools
from unittest import mock

import pytest
import torch
from models import GPT, Block, Clipped
from oracle import assert_close, cp, recording, relative_error
from rollouts import assert_shared, compare, rollouts
from torch import nn

import cp_compile
from cp_compile.passes import aot
from cp_compile.runtime.packed import packing_of


def _ids(rows=3, prompt=60, completion=9):
    return rollouts(rows, prompt, completion)["input_ids"]


def _read_late():
    model, ids = GPT(layers=1), _ids()
    compiled = cp(model, dynamic=True)
    logits, expected = compiled(ids), model(ids).detach()
    copied = logits.double().clone()
    assert packing_of(copied) and all("data" not in vars(x._contents) for x in (logits, copied))
    assert relative_error(cp_compile.full(logits[:, -9:].log_softmax(-1)), expected[:, -9:].log_softmax(-1)) < 1e-5
    assert relative_error(torch.compile(torch.sin, backend="aot_eager")(copied.detach()), expected.sin()) < 1e-5
    for x in (written := compiled(ids).detach(), expected):
        x[1].mul_(2)
    assert packing_of(written) is None and relative_error(cp_compile.full(written), expected) < 1e-5
    with mock.patch.object(aot, "without_inductor", side_effect=AssertionError("a new tree compiled")):
        for sizes in ((4, 100, 30), (2, 140, 3), (5, 41, 20)):
            assert_shared(compare(compiled, model, [_ids(*sizes)]))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), cp_compile.measure() as measured:
            logits = compiled(ids)
        assert type(logits) is torch.Tensor and relative_error(logits, model(ids).detach()) < 1e-5
        assert_shared(measured)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 1])
def test_rows_are_made_when_read_and_new_trees_compile_nothing(pool, ranks):
    pool.run(ranks, _read_late)


def _gradients_between_graphs():
    embedding, blocks, ids = nn.Embedding(24, 8), [Block(8, 2) for _ in range(2)], _ids()
    compiled, upstream = [cp(block) for block in blocks], torch.randn(*ids.shape, 8)

    def run(layers, watches):
        states = [embedding(ids) * 2]
        for layer in layers:
            if watches:
                states[-1].retain_grad()
            states.append(layer(states[-1]))
        return states[:-1], sum((x * upstream).sum() for x in states)

    def retained(layers):
        states, loss = run(layers, watches=True)
        loss.backward()
        return {f"gradient {number}": cp_compile.full(x.grad) for number, x in enumerate(states)}

    assert_close(retained(compiled), retained(blocks))
    with recording() as record:
        found, expected = (torch.autograd.grad(run(x, False)[1], embedding.weight)[0] for x in (compiled, blocks))
    assert relative_error(found, expected) < 1e-5 and all(plan.call.widths.batch == 1 for plan in record.attention)
    states, loss = run(compiled, watches=False)
    for grad in torch.autograd.grad(loss, states):
        with pytest.raises(RuntimeError, match="share_prefixes=False"):
            cp_compile.full(grad)
    states, loss = run(compiled, watches=False)
    states[1].register_hook(lambda grad: grad.clamp(-1, 1))
    with pytest.raises(RuntimeError, match="share_prefixes=False"):
        loss.backward()


def _clipped_between_graphs():
    embedding, blocks, ids = nn.Embedding(24, 8), [Block(8, 2) for _ in range(2)], _ids()
    upstream, clip = torch.randn(*ids.shape, 8), functools.partial(torch.clamp, min=-0.1, max=0.1)

    def hooked(x, hook=clip):
        x.register_hook(hook)
        return x.clone()

    def gradient(layers, before=lambda x: x, between=lambda x: x):
        loss = (layers[1](between(layers[0](before(embedding(ids))))) * upstream).sum()
        return torch.autograd.grad(loss, embedding.weight)[0]

    compiled = [cp(block) for block in blocks]
    for between in (hooked, Clipped.apply):
        assert relative_error(gradient(compiled, between=between), gradient(blocks, between=between)) < 1e-5
    for hook in (clip, lambda grad: grad * upstream):
        with pytest.raises(RuntimeError, match="share_prefixes=False"):
            gradient(compiled, before=functools.partial(hooked, hook=hook))


@pytest.mark.slow
def test_a_gradient_that_is_clipped_between_graphs(pool):
    pool.run(2, _clipped_between_graphs)


@pytest.mark.slow
def test_the_gradient_of_each_row_is_right_or_refused(pool):
    pool.run(2, _gradients_between_graphs)
