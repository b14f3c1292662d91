"""Liger's kernels stay sharded. The oracle runs the real ones, under Triton's interpreter."""

from unittest import mock

import pytest
import torch
from architectures import GROUPED
from interpreted import kernels_of
from oracle import assert_close, attend, check, cp, results
from text_batches import language

import cp_compile

LENGTH, WIDTH = 18, 8
TARGET = torch.tensor([1, 5, -100] * (2 * LENGTH // 3))
TABLES = torch.arange(8.0 * LENGTH).view(2, 1, LENGTH, 4).sin()
CALLS = {
    "Gemma's norm": lambda ops, x, w: ops.LigerRMSNormFunction.apply(x, w[0], 1e-3, 1.0, "gemma", False),
    "a norm with a residual": lambda ops, x, w: ops.LigerFusedAddRMSNormFunction.apply(x, x.sin(), w[0], 1e-3),
    "layer norm": lambda ops, x, w: ops.LigerLayerNormFunction.apply(x, w[0], w[1], 1e-3),
    "GeGLU": lambda ops, x, w: ops.LigerGELUMulFunction.apply(x @ w, x.cos()),
    "scaled SwiGLU": lambda ops, x, w: ops.LigerSiLUMulFunction.apply(x @ w, x.cos(), 0.5, 3.0),
    "partial RoPE": lambda ops, x, w: ops.LigerRopeFunction.apply((x @ w)[:, None], x.cos()[:, None], *TABLES),
    "views of the results": lambda ops, x, w: [
        ops.LigerRMSNormFunction.apply(x.transpose(0, 1), w[0], 1e-3).view(-1),
        ops.LigerRopeFunction.apply(*(x.view(2, -1, 2, 4).transpose(1, 2) * n for n in (2, 3)), *TABLES)[0]
        .transpose(1, 2)
        .view(-1),
    ],
    "a capped, smoothed loss": lambda ops, x, w: ops.LigerFusedLinearCrossEntropyFunction.apply(
        x.flatten(0, 1), w, TARGET, w[0], None, -100, 0.0, 0.1, "sum", 2.0, False, None, False, True, True
    ),
    "a loss for each token": lambda ops, x, w: ops.LigerCrossEntropyFunction.apply(
        (x @ w).flatten(0, 1), TARGET, None, -100, 0.0, 0.0, "none"
    ),
}


def _call(name):
    from liger_kernel import ops

    args = torch.randn(2, LENGTH, WIDTH, requires_grad=True), torch.randn(WIDTH, WIDTH, requires_grad=True)
    with kernels_of("liger_kernel"):
        check(lambda x, w: CALLS[name](ops, attend(x) * 2, w * 1), *args)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel(pool, name):
    pool.run(2, _call, name)


def _patched_llama():
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model = modeling_llama.LlamaForCausalLM(modeling_llama.LlamaConfig(**GROUPED, use_cache=False))
    with kernels_of("liger_kernel"), mock.patch.dict(vars(modeling_llama)):  # which Liger changes
        apply_liger_kernel_to_llama(model=model)
        compiled, parameters = cp(model, fullgraph=False), dict(model.named_parameters())
        for size in [(2, 24), (3, 35)]:
            batch = language(*size)
            with cp_compile.measure() as measured:
                actual = results(compiled, (), batch, parameters)
            assert_close(actual, results(model, (), batch, parameters))
            assert measured.sharded_share > 0.99 and not measured.gathered_bytes, str(measured)


@pytest.mark.slow
def test_a_patched_llama(pool):
    pool.run(2, _patched_llama)
