"""Random trees, paddings and masks match one device, and what must not be shared is not."""

import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from models import Clipped
from oracle import cp, relative_error, slow
from rollouts import assert_shared, compare
from torch import nn

import cp_compile
from cp_compile.comm.group import Group
from cp_compile.runtime.prefix_tree import PrefixTree

SEEDS = int(os.environ.get("CP_COMPILE_SEEDS", "4"))
VOCABULARY, WIDTH = 11, 8
MASKS = {
    "causal": lambda q, kv, batch: kv <= q,
    "window": lambda q, kv, batch: (kv <= q) & (q - kv < 23),
    "chunks": lambda q, kv, batch: (kv <= q) & (q // 32 == kv // 32),
    "documents": lambda q, kv, batch: (kv <= q) & _same_document(batch["document"]),
    "dense": lambda q, kv, batch: batch["dense"],
    "bidirectional": lambda q, kv, batch: kv >= 0,
    "prefix": lambda q, kv, batch: (kv <= q) | (kv < batch["prefix"].view(-1, 1, 1, 1)),
}


def _same_document(document):
    return document[:, None, :, None] == document[:, None, None]


class Model(nn.Module):
    def __init__(self, mask="causal", change=lambda x, batch: x, dropout=0.0):
        super().__init__()
        self.mask, self.change, self.dropout = MASKS[mask], change, dropout
        self.embedding, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(400, WIDTH)
        self.qkv, self.head = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2)), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        ids = batch["ids"]
        index = torch.arange(ids.shape[1])
        visible = self.mask(index[:, None], index, batch) & batch["real"][:, None, None]
        x = self.change(self.embedding(ids) + self.position(batch["positions"]), batch)
        for qkv in self.qkv:
            q, k, v = qkv(F.layer_norm(x, [WIDTH])).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, visible, self.dropout).transpose(1, 2).flatten(2)
        chosen = self.head(x).log_softmax(-1)[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
        return x, (chosen * batch["weight"]).sum()


def random_tree(draw, rows, length):
    """Each row continues an earlier one from a random place, or now and then begins anew."""
    ids, real = torch.randint(VOCABULARY, (rows, length)), torch.ones(rows, length, dtype=torch.bool)
    real[0, : draw.choice([0, draw.randrange(20)])] = False
    for row in range(1, rows):
        parent, shared = draw.randrange(row), draw.choice([length, 0, *[draw.randrange(length * 3 // 4, length)] * 6])
        shared = max(shared, length * 3 // 4) if row < 3 else shared
        ids[row, :shared], real[row, :shared] = ids[parent, :shared], real[parent, :shared]
    for row in range(rows):
        real[row, length - draw.choice([0, draw.randrange(12)]) :] = False
    order = torch.randperm(rows)
    ids, real = ids[order], real[order]
    document = (ids == 0).cumsum(1) // 4
    dense = _same_document(document).tril()
    batch = {"ids": ids, "real": real, "positions": real.cumsum(1), "document": document, "dense": dense}
    return batch | {"weight": torch.randn(rows, 1), "prefix": torch.full([rows], length - 3)}


def _random(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = Model(list(MASKS)[seed % 5])
    compiled = cp(model, dynamic=True)
    for _ in range(6):
        batch = random_tree(draw, draw.randrange(3, 7), draw.randrange(70, 300))
        assert_shared(compare(compiled, model, [batch]))


@pytest.mark.parametrize("seed", [seed if seed == 4 else slow(seed) for seed in range(SEEDS + 1)])
def test_random_trees(pool, seed):
    pool.run(1 + seed % 4, _random, seed)


def _differing(name):
    def change(batch):
        batch[name][:, 0] = torch.arange(3) if name == "positions" else torch.tensor([True, False, False])
        batch[name][2, 1] = 0

    return change


def _with_pictures(x, batch):
    return x.masked_scatter((batch["ids"] == 1)[..., None], batch["pictures"])


#: The model's options, what is done to the batch, and what is said.
UNSHARED = {
    "bidirectional": ({"mask": "bidirectional"}, None, "see later tokens"),
    "prefix-LM": ({"mask": "prefix"}, None, "see later tokens"),
    "positions": ({}, _differing("positions"), "too little in common, given"),
    "padding": ({}, _differing("real"), "too little in common, given"),
    "pictures": ({"change": _with_pictures}, None, "too little in common, given"),
    "a scale for each row": ({"change": lambda x, batch: x * batch["weight"][..., None]}, None, "differs by row"),
    "mixed rows": ({"change": lambda x, batch: x + x.roll(1, 0)}, None, "each token of each row alone"),
    "a sum over tokens": ({"change": lambda x, batch: x - x.sum(1, keepdim=True) / 90}, None, "each token of each row"),
    "a later token": ({"change": lambda x, batch: x.flip(1)}, None, "each token of each row alone"),
    "a gradient for each row": ({"change": lambda x, batch: x + batch["offset"]}, None, "needs a gradient"),
}


def _alike():
    batch = random_tree(random.Random(0), 3, 90)
    batch["ids"][:, :80], batch["ids"][:, 2], batch["real"][:] = batch["ids"][0, :80].clone(), 1, True
    batch["positions"] = batch["real"].cumsum(1)
    return batch | {"pictures": torch.randn(270, WIDTH), "offset": torch.zeros(3, 90, WIDTH, requires_grad=True)}


def _unshared(name):
    options, change, reason = UNSHARED[name]
    model, batch = Model(**options), _alike()
    if change:
        change(batch)
    (found,) = compare(cp(model, strict=False), model, [batch]).prefixes
    assert found.computed == found.tokens and reason in found.reason, found


@pytest.mark.parametrize(
    "name", [name if name in ("prefix-LM", "a sum over tokens") else slow(name) for name in UNSHARED]
)
def test_what_must_not_be_shared(pool, name):
    pool.run(2, _unshared, name)


def _dropout(options):
    model = Model(**options)
    with cp_compile.measure() as measured:
        rows = cp_compile.full(cp(model)(_alike())[0])[:, :80]
    assert not torch.allclose(rows[0], rows[1])
    assert any(word in measured.prefixes[0].reason for word in ("dropout", "random"))


def _dropped(x, batch):
    return F.dropout(x, 0.5)


@pytest.mark.parametrize("options", [{"dropout": 0.5}, slow({"change": _dropped})])
def test_each_row_keeps_its_own_dropout(pool, options):
    pool.run(1, _dropout, options)


def _clipped():
    model = Model(change=lambda x, batch: Clipped.apply(x))
    assert "needs the gradient of each row" in compare(cp(model), model, [_alike()]).prefixes[0].reason


def test_a_gradient_that_is_clipped_by_row_is_not_summed_first(pool):
    pool.run(1, _clipped)


def _pooled_last():
    model, batch = Model(), _alike()

    def centred(batch, ignored):
        x = model(batch)[0]
        return (x - x.amax(1, keepdim=True)) * (batch["ids"] != ignored)[..., None]

    with cp_compile.measure() as measured:
        found = cp(centred, dynamic=True)(batch, -100)
    found.sum().backward(retain_graph=True)
    assert relative_error(cp_compile.full(found).detach(), centred(batch, -100).detach()) < 1e-5
    assert_shared(measured)


def test_a_reduction_over_tokens_stays_within_its_row(pool):
    pool.run(1, _pooled_last)


def _switched_off():
    model = Model()
    assert not compare(cp(model, share_prefixes=False), model, [_alike()]).prefixes


@pytest.mark.slow
def test_the_option_turns_it_off(pool):
    pool.run(1, _switched_off)


def test_explain_says_what_is_shared():
    model, batch = Model(), _alike()
    shared, plain = (
        cp_compile.explain(model, batch, world_size=2, options={"share_prefixes": x}) for x in (True, False)
    )
    (found,) = shared.prefixes
    assert found.computed <= 110 and f"{found.computed} of 270 tokens" in str(shared)
    assert shared.activation_bytes < 0.5 * plain.activation_bytes
    assert shared.attention[0].plan.call.q_length == found.computed


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_has_a_node_for_each_distinct_beginning(seed):
    ids = torch.randint(2, (9, 7), generator=torch.Generator().manual_seed(seed))
    tree, tokens = PrefixTree([ids], Group()), list(itertools.product(range(9), range(7)))
    beginnings = {int(tree.nodes[b, s]): tuple(ids[b, : s + 1].tolist()) for b, s in tokens}
    assert all(beginnings[int(tree.nodes[b, s])] == tuple(ids[b, : s + 1].tolist()) for b, s in tokens)
    assert len(set(beginnings.values())) == len(beginnings) == tree.size
    assert tree.nodes.flatten()[tree.tokens].tolist() == list(range(tree.size))
    for (k, key), (q, query) in itertools.product(beginnings.items(), repeat=2):
        assert (k <= q < tree.ends[k]) == (query[: len(key)] == key)
