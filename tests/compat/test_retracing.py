"""Tracing under guards of our own, and what we read from autograd's nodes."""

import torch
from torch import nn

from cp_compile.compat.autograd import embedded_ids, is_gradient_watched, origins
from cp_compile.compat.dynamo import replacing_hooks
from cp_compile.compat.retracing import Retracing


def test_what_a_trace_assumes_becomes_its_guards():
    retracing = Retracing({"length": 12, "offset": -100})
    with retracing.tracing():
        assert retracing.sizes["length"] % 4 == 0
        retracing.settle()
    assert retracing.holds({"length": 40, "offset": -3}) and not retracing.holds({"length": 41, "offset": -3})


def test_a_gradient_is_followed_to_its_embedding():
    embedding, ids = nn.Embedding(9, 4), torch.randint(9, (2, 5))
    x = (embedding(ids) * 2 + embedding(torch.arange(5))).double().view(2, 5, 4).clone()
    (node,) = origins(x)
    assert embedded_ids(node).equal(ids)
    assert [embedded_ids(node) for node in origins(x * ids[..., None])] == [None]
    assert not is_gradient_watched(x)
    x.register_hook(torch.neg)
    assert is_gradient_watched(x)


def test_hooks_are_replaced_for_a_while():
    def add_one(module, args, output):
        return output + 1

    module = nn.Identity()
    for _ in range(2):
        module.register_forward_hook(add_one)
    with replacing_hooks(module, "add_one", lambda *_: 7):
        assert module(0) == 7
    assert module(0) == 1
