"""flash-linear-attention itself, under Triton's interpreter: as the kernel that a program calls, and as ours."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from interpreted import kernels_of
from oracle import assert_close, cp, results
from other_kernels import token_by_token

import cp_compile
from cp_compile.kernels import recurrence

LENGTH, WIDTH = 72, 16


def _program(name):
    from fla import ops

    kernel = getattr(ops, name)

    def program(q, k, v, g, beta, initial):
        options = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return kernel(q, k, v, g=-F.softplus(g) / 16, beta=beta.sigmoid(), **options)

    def reference(q, k, v, g, beta, initial):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return token_by_token(q / WIDTH**0.5, k, v, -F.softplus(g) / 16, beta.sigmoid(), initial)

    wide, narrow = (1, LENGTH, 1, WIDTH), (1, LENGTH, 1)
    shapes = wide, wide, wide, wide if "kda" in name else narrow, narrow, (1, 1, WIDTH, WIDTH)
    return program, reference, [torch.randn(shape, requires_grad=True) for shape in shapes]


def _called_by_a_program(name):
    program, reference, args = _program(name)
    with cp_compile.measure() as measured:
        actual = results(cp(program), args)
    assert_close(actual, results(reference, args))
    assert measured.flops.sharded > 0 and measured.sharded_share == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_its_functions_become_our_recurrence(pool, name):
    pool.run(2, _called_by_a_program, name)


def _as_our_kernel(name):
    program, reference, args = _program(name)
    with (
        mock.patch.object(recurrence, "can_use_fla", lambda v: True),
        mock.patch.object(recurrence, "_by_chunks", None),
        kernels_of("fla"),
    ):
        assert_close(results(cp(program), args), results(reference, args))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_its_kernels_pass_state_between_the_ranks(pool, name):
    pool.run(2, _as_our_kernel, name)
