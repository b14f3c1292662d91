"""``register_rule`` for functions, autograd functions and Triton kernels, which Dynamo cannot see into."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from oracle import assert_close, cp, results
from other_kernels import CausalConv1d, load
from ranks import group

import cp_compile

LENGTH, WIDTH = 50, 6


def attend(x):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


@triton.jit
def _scale_rows(source, weight, target, WIDTH: tl.constexpr):
    columns = tl.arange(0, 8)
    inside, places = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    tl.store(target + places, tl.load(source + places, inside) * tl.load(weight + columns, inside), inside)


def _check(kernel, lengths=(LENGTH,), fullgraph=True):
    def program(x, w):
        return attend(kernel(attend(x), w))

    compiled = cp(program, fullgraph=fullgraph)
    for length in lengths:
        args = [torch.randn(2, length, WIDTH, requires_grad=True), torch.randn(WIDTH, 4, requires_grad=True)]
        assert_close(results(compiled, args), results(program, args))


def _triton():
    rows = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            rows.append(x.numel() // WIDTH)
            out = torch.empty(x.shape)
            _scale_rows[(rows[-1],)](x.contiguous(), weight, out, WIDTH)
            return out + bias

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            of_weight, grad = (grad * x).flatten(0, -2).sum(0), grad.contiguous()
            _scale_rows[(grad.numel() // WIDTH,)](grad, weight, grad, WIDTH)  # over the gradient that it was given
            return grad, of_weight, None

    scale = Scale.apply
    cp_compile.register_rule(Scale, "... _, _ -> ... _")
    _check(lambda x, w: scale(x, w.sum(1), 0.5) * 2, lengths=(LENGTH, 64))
    assert rows[-3:] == [2 * 64 // group().size()] * 2 + [2 * 64]


def test_a_triton_kernel_runs_on_its_ranks_rows(pool):
    pool.run(2, _triton)


def _across_channels():
    shapes = []

    @torch.compiler.disable
    def smooth(x, rate, *, power):
        shapes.append(x.shape)
        return (x * rate).cumsum(1).flip(1).cumsum(1) / 99, None, x.abs().pow(power).sum()

    cp_compile.register_rule(smooth, "b _t d, d -> b _t d,")

    def kernel(x, w):
        out, _, norm = smooth(x, w[:, 0], power=2)
        return out + norm / 999

    _check(kernel)
    assert shapes[-3:] == [(2, LENGTH, WIDTH // 3)] * 2 + [(2, LENGTH, WIDTH)]


def test_a_kernel_that_mixes_tokens_gets_a_share_of_the_channels(pool):
    pool.run(3, _across_channels)


def _halo():
    lengths = []

    def blur(x, weight, bias=None):
        lengths.append(x.shape[1])
        return F.conv1d(F.pad(x.mT, (2, 1), "replicate"), weight[:, None], bias, groups=WIDTH).mT

    cp_compile.register_rule(blur, "x: b s _, weight: _ _, bias: _ -> b s _", halo={"s": (2, 1)})
    _check(lambda x, w: blur(x, w) + blur(x, bias=w[:, 0], weight=w.sin()))
    assert max(lengths[-6:-2]) <= LENGTH // group().size() + 7


def test_a_halo_and_the_true_ends_of_the_sequence(pool):
    pool.run(3, _halo)


def _expanded():
    def add(x, table):
        assert table.stride(-1) == 1
        return x + table

    cp_compile.register_rule(add, "b s _, b s _ -> b s _")
    _check(lambda x, w: add(x, x[0].sin().expand_as(x)))


def test_an_expanded_argument_keeps_its_innermost_dimension(pool):
    pool.run(2, _expanded)


def _causal_conv1d():
    convolve, document = load(CausalConv1d).causal_conv1d_fn, (torch.arange(LENGTH) // 13).repeat(2, 1).int()
    _check(lambda x, w: convolve(x.mT, w, w[:, 0], document, activation="silu").mT)


def test_causal_conv1d_with_documents(pool):
    pool.run(2, _causal_conv1d)


WEIGHT = torch.ones(WIDTH, requires_grad=True)
MISUSES = {
    "writes to an argument": (lambda x: x.mul_(2), "b s _ -> b s _"),
    "draws random numbers": (lambda x: F.dropout(x), "b s _ -> b s _"),
    "needs a gradient and is not an argument": (lambda x: x * WEIGHT, "b s _ -> b s _"),
    "does not fit a tensor": (lambda x: x + 1, "s _ -> s _"),
    "a term for each tensor": (lambda x: x + 1, "b s _, _ -> b s _"),
    "have the sizes": (lambda x: x[:, 1:], "b s _ -> b s _"),
}


def _misuse(message):
    kernel, equation = MISUSES[message]
    cp_compile.register_rule(kernel, equation)
    with pytest.raises(Exception, match=message):
        cp(lambda x: kernel(attend(x)), fullgraph=False)(torch.randn(2, LENGTH, WIDTH))


@pytest.mark.parametrize("message", MISUSES)
def test_a_kernel_that_would_give_a_wrong_result_is_refused(pool, message):
    pool.run(2, _misuse, message)


def test_a_bare_triton_kernel_is_refused():
    with pytest.raises(ValueError, match="the function that launches it"):
        cp_compile.register_rule(_scale_rows, "s _ -> s _")
