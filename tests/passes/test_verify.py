"""The verifier finds rules and rewrites that are wrong on purpose."""

from unittest import mock

import pytest
import torch
from ranks import assert_same_collectives
from test_passes import X, after, attend

from cp_compile.ir.layout import Layout, Shard
from cp_compile.passes.sharding.decisions import OpStrategy
from cp_compile.passes.sharding.partition import _Rewrite
from cp_compile.passes.sharding.rule import RULES, Rule

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (lambda shard: OpStrategy([shard, shard], [shard]), "wrong number of operands"),
        (lambda shard: OpStrategy([shard], [Shard(2, Layout.zigzag(8, 2))]), "does not span"),
        (lambda shard: OpStrategy([shard], [None]), "does not have its placement's shape"),
        (lambda shard: OpStrategy([shard], [Shard(2, Layout((0, 1), (5, 9)))]), "does not have its placement's shape"),
    ],
)
def test_a_wrong_rule(strategy, words):
    with (
        mock.patch.dict(RULES, {aten.sin: Rule(lambda node, offer, sharding: strategy(offer.shard))}),
        pytest.raises(AssertionError, match=words),
    ):
        after("partition", lambda x: attend(x).sin(), X)


def test_a_missing_all_reduce():
    with (
        mock.patch.object(_Rewrite, "_convert", lambda self, node, *_: self.local[node]),
        pytest.raises(AssertionError, match="reads one rank's part"),
    ):
        after("partition", lambda x: torch.ops.cp_compile.from_local(x, 2, 1, 9, 2, 0).sum().sin(), X[:, :, :4])


def test_ranks_with_different_collectives():
    with pytest.raises(AssertionError, match="different collectives"):
        assert_same_collectives([{"graph": [["gather", "scan"]]}, {"graph": [["scan", "gather"]]}])
