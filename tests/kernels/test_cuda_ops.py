"""The choices that are made for a GPU alone: cuDNN, flash or Triton, and the process group's backends."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from counts import as_on_an_h100
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from cp_compile.attention.ops import attention
from cp_compile.comm import mesh
from cp_compile.comm.group import Group
from cp_compile.ir import expr
from cp_compile.ir.spec import Spec
from cp_compile.kernels import cuda_ops, flash
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.choice import KernelOptions, choose
from cp_compile.kernels.interface import TILE, Kind, Scoring, Sums, Tiles, Upstream
from cp_compile.options import Settings
from cp_compile.passes.capture import capture
from cp_compile.passes.capture.backends import note_sdpa_backends
from cp_compile.passes.job import Job

CUDNN, FLASH, MATH = "CUDNN_ATTENTION", "FLASH_ATTENTION", "MATH"
PLAIN = Scoring(1.0, expr.TRUE, expr.var("score", torch.float32))


def problem(rows, columns, kind=Kind.FULL):
    q, k = (torch.empty(1, n, 32, 128, dtype=torch.bfloat16, device="meta").transpose(1, 2) for n in (rows, columns))
    borders = [[*range(0, n, TILE), n] for n in (rows, columns)]
    kinds = torch.full((1, *(len(x) - 1 for x in borders)), kind, dtype=torch.uint8)
    return q, k, Tiles(torch.arange(rows), torch.arange(columns), *borders, kinds)


def chosen(rows, columns, backends=(CUDNN, FLASH, MATH), kernel="auto", backward=False, kind=Kind.FULL):
    q, k, tiles = problem(rows, columns, kind)
    found = choose(
        KernelOptions(kernel, backends, True), q, k, k, tiles, PLAIN, Upstream(q, q, q) if backward else None
    )
    return "triton" if found is flash else next((name for name, x in cuda_ops._KERNELS.items() if x is found), "matmul")


@pytest.fixture
def h100():
    with as_on_an_h100():
        yield


def test_sdpas_preference_decides_among_torchs_ops(h100):
    assert [chosen(1024, 1024, x) for x in [(CUDNN, FLASH), (FLASH, CUDNN), (MATH,)]] == [CUDNN, FLASH, "triton"]
    assert chosen(1024, 1024, kind=Kind.PARTIAL) == chosen(1024, 256) == "triton"


def test_cudnns_backward_never_gets_keys_that_end_in_half_a_tile(h100):
    assert chosen(704, 704) == chosen(704, 768, backward=True) == CUDNN
    assert chosen(704, 704, backward=True) == chosen(704, 704, (CUDNN,), backward=True) == "triton"
    assert chosen(704, 704, kernel="aten", backward=True) == FLASH


def test_cudnn_builds_few_kernels_for_shapes_that_keep_changing(h100):
    found = [chosen(4096, 4096 + 128 * number) for number in range(100)]
    assert found == [CUDNN] * cuda_ops.Builds.FREE + ["triton"] * (100 - cuda_ops.Builds.FREE)
    assert chosen(4096, 4096) == CUDNN
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False):
        again = [chosen(16384, 16384) for _ in range(40)]
    assert again[0] == "triton" and again[-1] == CUDNN


def test_cudnn_gets_out_and_its_gradient_laid_out_as_q(h100):
    q, k, tiles = problem(1024, 1024)
    other = q.contiguous()
    upstream, sums = (
        Upstream(other, other, q[..., 0].float()),
        Sums(Accumulator.gradients(q), Accumulator.gradients(k, k), {}),
    )
    with mock.patch.object(cuda_ops, "cudnn_attention_backward", return_value=(q, k, k)) as op:
        cuda_ops._KERNELS[CUDNN].backward(q, k, k, upstream, tiles, PLAIN, sums)
    grad_out, _, _, _, out, *_ = op.call_args.args
    assert grad_out.stride()[1:] == out.stride()[1:] == q.stride()[1:] != other.stride()[1:]


def test_each_call_keeps_the_backends_that_sdpa_kernel_allowed_there():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def program(x):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            x = checkpoint(attend, attend(x), use_reentrant=False)
        x = attend(x)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True):
            return attend(x)

    modules = []
    torch.compile(program, backend=lambda module, _: modules.append(module) or module.forward)(torch.ones(1, 1, 8, 8))
    job = Job(modules[0], [], Settings(), Group("cp", 0, 2))
    with mock.patch("cp_compile.passes.capture.backends.sdpa_backends", return_value=(CUDNN, FLASH, MATH)):
        note_sdpa_backends(job.module.graph, job)
    capture(job.module.graph, job)
    calls = [node for each in modules[0].modules() for node in each.graph.nodes if node.target is attention]
    found = [[x for x in Spec.from_text(node.args[6]).sdpa_backends if x in (CUDNN, FLASH)] for node in calls]
    assert found == [[FLASH], [CUDNN, FLASH], [FLASH, CUDNN], [FLASH]]  # the checkpoint's comes last


def test_a_group_that_we_start_serves_the_gpu_whatever_the_first_graph_runs_on():
    with mock.patch.object(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda")):
        assert mesh._backends() == "cpu:gloo" + ",cuda:nccl" * torch.distributed.is_nccl_available()
    with mock.patch.object(torch.accelerator, "current_accelerator", lambda check_available: None):
        assert mesh._backends() == "cpu:gloo"
