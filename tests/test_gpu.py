"""The whole backend on CUDA tensors. The ranks share one GPU and talk through gloo, which NCCL would refuse."""

import pytest
import torch
from models import GPT, tokens
from oracle import check, qkv
from programs import mask_data, masked_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _attention(names, kernel, strategy, dtype):
    with torch.device("cuda"):
        inputs = *qkv(1031, kv_heads=2, width=64, dtype=dtype), mask_data(1031)
    program, tolerance = masked_attention(names), 1e-5 if dtype == torch.float32 else 1e-2
    check(program, *inputs, kernel=kernel, strategy=strategy, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("kernel", "strategy"), [("auto", "ring"), ("triton", "all_to_all"), ("aten", "all_gather")])
@pytest.mark.parametrize("names", [["causal"], ["causal", "documents"]])
def test_attention(pool, names, kernel, strategy, dtype):
    pool.run(3, _attention, names, kernel, strategy, dtype)


def _model():
    ids = tokens(157).cuda()
    check(GPT().cuda(), ids, ids, compiler="inductor")


def test_a_model_through_inductor(pool):
    pool.run(2, _model)
