"""FlashAttention's functions become our attention, also through transformers."""

from unittest import mock

import pytest
import torch
import transformers
from architectures import GROUPED
from oracle import assert_close, check, cp, exhaustive, recording, results, slow
from other_kernels import FlashAttention2, FlashAttention3, FlashAttention4, load
from text_batches import collated, ids
from transformers import modeling_flash_attention_utils as utils

import cp_compile
from cp_compile.attention.ops import attention

LENGTH = 61
BORDERS, KEY_BORDERS = (torch.tensor(x, dtype=torch.int32) for x in ([0, 9, 40, LENGTH], [0, 20, 35, LENGTH]))
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.01])
CALLS = {
    "2, causal": (FlashAttention2, lambda fa, q, k, v, _: fa.flash_attn_func(q, k, v, 0.0, 0.3, True)),
    "2, more keys, capped, with ALiBi": (
        FlashAttention2,
        lambda fa, q, k, v, _: fa.flash_attn_func(q[:, 9:], k, v, window_size=(9, 2), softcap=2.0, alibi_slopes=SLOPES),
    ),
    "2, packed qkv": (FlashAttention2, lambda fa, q, *_: fa.flash_attn_qkvpacked_func(torch.stack([q, -q, q * q], 2))),
    "2, documents": (
        FlashAttention2,
        lambda fa, q, k, v, _: fa.flash_attn_varlen_func(
            q[0], k[0], v[0], BORDERS, BORDERS, 31, 31, causal=True, window_size=(7, 7)
        ),
    ),
    "2, queries with no keys": (
        FlashAttention2,
        lambda fa, q, k, v, _: fa.flash_attn_varlen_func(q[0], k[0], v[0], BORDERS, KEY_BORDERS, 31, 26, causal=True),
    ),
    "3, with the lse": (
        FlashAttention3,
        lambda fa, q, k, v, _: fa.flash_attn_func(q, k, v, causal=True, num_splits=2, return_attn_probs=True),
    ),
    "4, sinks": (FlashAttention4, lambda fa, q, k, v, s: fa.flash_attn_func(q, k, v, causal=True, learnable_sink=s)),
    "4, documents with sinks and the lse": (
        FlashAttention4,
        lambda fa, q, k, v, s: fa.flash_attn_varlen_func(
            q[0], k[0], v[0], None, BORDERS, BORDERS, window_size=(5, None), learnable_sink=s, return_lse=True
        ),
    ),
}


def inputs():
    shapes = (2, LENGTH, 4, 8), (2, LENGTH, 2, 8), (2, LENGTH, 2, 8), (4,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def _call(name):
    kind, call = CALLS[name]
    library = load(kind)
    check(lambda *args: call(library, *args), *inputs()).assert_no_square(LENGTH)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_becomes_our_attention(pool, name):
    pool.run(2, _call, name)


def _left_alone():
    attend = load(FlashAttention3).flash_attn_func
    q, k, v, scale = inputs()
    unknown = check(lambda *args: attend(*args, q_descale=scale[0]), q, k, v, sharded=False, fullgraph=False)
    assert not unknown.attention
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda *args: attend(*args), backend="eager", fullgraph=True)(q, k, v)


def test_an_unknown_option_or_another_backend_gets_the_kernel_itself(pool):
    pool.run(1, _left_alone)


def padded(side):
    def batch(rows, length):
        found = collated(ids(rows, length))
        return {name: x.flip(1) if side == "left" else x for name, x in found.items()}

    return batch


def packed(**options):
    def batch(rows, length):
        documents = [{"input_ids": row[: length // 2 - 7 * i].tolist()} for i, row in enumerate(ids(rows, length))]
        return transformers.DataCollatorWithFlattening(**options)(documents)

    return batch


BATCHES = {
    "padded on the right": padded("right"),
    "padded on the left": padded("left"),
    "packed, by positions": packed(),
    "packed, with borders": packed(return_flash_attn_kwargs=True),
}


def _through_transformers(name, sizes):
    library = load(FlashAttention2)
    functions = library.flash_attn_func, library.flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    config = transformers.MistralConfig(**GROUPED | {"num_hidden_layers": 2}, sliding_window=20, use_cache=False)
    model = transformers.MistralForCausalLM(config)
    config._attn_implementation_internal = "flash_attention_2"
    with mock.patch.object(utils, "_lazy_imports", lambda *_, **__: functions):
        utils.lazy_import_flash_attention("flash_attention_2")
    compiled, parameters = cp(model, fullgraph=False), dict(model.named_parameters())
    for size in sizes:
        batch = BATCHES[name](*size)
        with recording() as record, cp_compile.measure() as measured:
            actual = results(compiled, (), batch, parameters)
        assert_close(actual, results(model, (), batch, parameters))
        assert len(record.attention) == 2 and measured.sharded_share > 0.99, str(measured)
        assert sum(node.target is attention for graph in record.graphs[-1:] for node in graph.nodes) in (0, 2)


@pytest.mark.parametrize("name", [slow("padded on the left"), "packed, by positions"])
def test_transformers_layers_share_one_graph(pool, name):
    pool.run(2, _through_transformers, name, [(3, 70)])


@pytest.mark.slow
@pytest.mark.parametrize("name", [exhaustive("padded on the right"), "packed, with borders"])
def test_transformers_batches_of_changing_size(pool, name):
    pool.run(2, _through_transformers, name, [(3, 70), (2, 91)])
