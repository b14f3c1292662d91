"""The whole backend on CUDA tensors. The ranks share one GPU and talk through gloo, which NCCL would refuse."""

import functools
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu import echoing
from kernel_cases import RELATIVE_BIAS, Case
from kernel_cases import check as check_kernel
from models import GPT, tokens
from oracle import check, cp, qkv
from programs import mask_data, masked_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from cp_compile.kernels import flash
from cp_compile.kernels.flash import launch, shapes, tuning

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


def _large_tiles(backend):
    with torch.device("cuda"):
        inputs = qkv(4099, kv_heads=2, width=64, dtype=torch.bfloat16)
    with sdpa_kernel(backend):
        check(
            functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True), *inputs, tolerance=1e-2
        )


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_large_tiles_follow_sdpas_choice(pool, backend):
    pool.run(2, _large_tiles, backend)


def _model():
    ids = tokens(157).cuda()
    check(GPT().cuda(), ids, ids, compiler="inductor")


def test_a_model_through_inductor(pool):
    pool.run(2, _model)


@pytest.fixture
def rank_of_eight(monkeypatch):
    """On the fake process group, because gloo itself waits for the device at each exchange."""
    monkeypatch.setattr(dist, "all_to_all_single", echoing(dist.all_to_all_single))
    dist.init_process_group("fake", rank=0, world_size=8)
    yield dist.group.WORLD
    dist.destroy_process_group()
    torch.compiler.reset()


def _synchronisations(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("kernel", ["auto", "triton"])
@pytest.mark.parametrize("mask", ["causal", "documents"])
def test_more_layers_wait_for_the_device_no_more_often(rank_of_eight, mask, kernel):
    with torch.device("cuda"):
        q, k, v = qkv(4096, batch=1, kv_heads=2, width=64, dtype=torch.bfloat16)
        document = torch.arange(4096) // 700

    def program(x, k, v, document, layers):
        options = {"is_causal": True} if mask == "causal" else {"attn_mask": document[:, None] == document}
        for _ in range(layers):
            x = F.scaled_dot_product_attention(x, k, v, enable_gqa=True, **options)
        return x.float().square().mean()

    def count(layers):
        torch.compiler.reset()
        compiled = cp(program, dynamic=False, kernel=kernel, mesh=rank_of_eight)

        def step():
            torch.autograd.grad(compiled(q, k, v, document, layers), (q, k, v))

        step()  # compiles, plans and tunes
        return _synchronisations(step)

    assert _synchronisations(document.sum().item) == 1
    assert count(4) <= count(1)


def _long(length, width):
    blocks = tuple((start, 128) for start in range(0, length, 128))
    return Case(q_blocks=blocks, kv_blocks=blocks, heads=4, kv_heads=2, width=width, dtype=torch.bfloat16)


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("width", [64, 128])
def test_each_candidate_through_descriptors(width, number, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    candidates = shapes.candidates
    monkeypatch.setattr(shapes, "candidates", lambda *args: [candidates(*args)[number]])
    monkeypatch.setattr(launch, "describe", mock.Mock(wraps=launch.describe))
    check_kernel(flash, _long(1024, width))
    assert launch.describe.called


def test_tuning_on_the_card():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has several candidates")
    with mock.patch.multiple(tuning, LEAST_WORK=0, do_bench=mock.Mock(wraps=tuning.do_bench), _fastest={}):
        check_kernel(flash, replace(_long(256, 64), dropout=0.2, **RELATIVE_BIAS))
        timings = tuning.do_bench.call_count
        check_kernel(flash, replace(_long(512, 64), dropout=0.2, **RELATIVE_BIAS))
        assert timings == tuning.do_bench.call_count == 9
