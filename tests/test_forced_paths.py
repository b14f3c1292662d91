"""Each path that sizes or timing would choose, forced on small inputs. CI runs these on several torch versions."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import causal_lm, tokens
from oracle import check, exhaustive, qkv
from programs import MASKS, mask_data, masked_attention

from cp_compile import ops
from cp_compile.kernels import cpu_race, matmul
from cp_compile.runtime import lazy_mask

LENGTH, VOCABULARY = 301, 67

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def used(owner, name):
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as spy:
        yield
    assert spy.called, f"{name} was not used"


def _fused_tiles(name):
    """A bias keeps ATen's op out."""
    with mock.patch.object(matmul, "FUSE_FROM", 0), used(matmul, "run_fused"):
        check(masked_attention([name], "finfo", alibi=True), *qkv(LENGTH, kv_heads=2), mask_data(LENGTH))


def _onednn_tiles(name):
    with (
        mock.patch.multiple(matmul, FUSE_FROM=0, CPU_SCORES=1),
        mock.patch.object(cpu_race, "winner", return_value=cpu_race.onednn_tiles),
        used(matmul, "onednn_linear"),
    ):
        check(masked_attention([name]), *qkv(LENGTH, kv_heads=2), mask_data(LENGTH))


def _lazy_mask_and_chunked_head(name):
    def program(q, k, v, data, head, labels):
        index = torch.arange(LENGTH)
        mask = MASKS[name](index[:, None], index, data) & (index <= index[:, None] + 9)
        torch._dynamo.graph_break()
        hidden = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return F.cross_entropy(F.linear(hidden, head).flatten(0, 1), labels.flatten()), mask

    head, labels = torch.randn(VOCABULARY, 32, requires_grad=True), torch.randint(VOCABULARY, (2, LENGTH))
    with (
        mock.patch.multiple("cp_compile.passes.memory.logits", NARROWEST=50, FEWEST=1),
        used(lazy_mask, "from_outputs") if name != "dense" else contextlib.nullcontext(),  # it has no formula
    ):
        record = check(program, *qkv(LENGTH), mask_data(LENGTH), head, labels, fullgraph=False)
    assert any(node.target is ops.by_rows for node in record.graphs[-1].nodes)


@pytest.mark.parametrize("name", [x if x in ("right padding", "documents", "dense") else exhaustive(x) for x in MASKS])
@pytest.mark.parametrize("path", [_fused_tiles, _onednn_tiles, _lazy_mask_and_chunked_head])
def test_a_path_under_a_mask(pool, path, name):
    pool.run(2, path, name)


def _long_padded_batch():
    ids, mask = tokens(2500), (torch.arange(2500) < torch.tensor([[2500], [2000]])).long()
    wins = mock.patch.object(cpu_race, "winner", return_value=cpu_race.onednn_tiles)
    with wins, mock.patch.object(matmul, "FUSE_FROM", 0), used(matmul, "run_fused"):
        check(causal_lm(num_hidden_layers=1), kwargs={"input_ids": ids, "attention_mask": mask, "labels": ids})


def test_a_long_padded_batch_where_the_tiles_win_their_race(pool):
    pool.run(2, _long_padded_batch)
