"""Ops that mix tokens run on a share of the heads, channels or rows, and programs with no attention are sharded."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, cp, exhaustive, recording, results, slow
from ranks import group

import cp_compile
from cp_compile import ops
from cp_compile.compat.sizes import hint

LENGTH, WIDTH = 40, 12
SUMS = (ops.all_reduce, ops.start_sum)


def attend(x):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


def long_convolution(x, w):
    length = x.shape[1]
    kernel = torch.fft.rfft(w[0] * torch.arange(1.0, length + 1)[:, None].reciprocal(), 2 * length, 0)
    return torch.fft.irfft(torch.fft.rfft(x, 2 * length, 1) * kernel, 2 * length, 1)[:, :length]


def gated_scan(x, w):
    gate, state, states = (x @ w).sigmoid(), torch.zeros_like(x[:, 0]), []
    for token in range(x.shape[1]):
        state = gate[:, token] * state + x[:, token]
        states.append(state)
    return torch.stack(states, 1)


def rnn(x, w):
    state, states = x.new_zeros(len(x), WIDTH), []
    for token in x.unbind(1):
        state = (state @ w + token).tanh()
        states.append(state)
    return torch.stack(states, 1)


def chunked_linear_attention(x, w):
    heads = (x @ w).unflatten(2, (4, -1)).transpose(1, 2)
    state, parts = x.new_zeros(len(x), 4, 3, 3), []
    for start in range(0, x.shape[1], 8):
        chunk = heads[:, :, start : start + 8]
        parts.append((chunk @ chunk.mT).tril() @ chunk + chunk @ state)
        state = state / 2 + chunk.mT @ chunk.sin()
    return torch.cat(parts, 2).transpose(1, 2).flatten(2) / 8


def solved_by_chunks(x, w):
    chunks = x.unflatten(1, (-1, 4))
    return torch.linalg.solve_triangular(chunks @ chunks.mT / 8, chunks, upper=False, unitriangular=True).flatten(1, 2)


def over_depth(x, w):
    layers = torch.stack([x, x @ w, x.sin()], 2)
    return ((x[:, :, None] @ layers.mT).softmax(-1) @ layers)[:, :, 0]


def transposed(x, w, **options):
    return F.conv_transpose1d(x.mT, torch.stack([w, w.T, w.sin(), -w, w], -1), w[0], **options).mT


def upsampled(x, w, mode):
    return F.interpolate(x.mT.unflatten(2, (-1, 4)), scale_factor=2, mode=mode).flatten(2).mT


MIXERS = {
    "attention over depth": over_depth,
    "FFT": long_convolution,
    "scan": gated_scan,
    "RNN": rnn,
    "loop over chunks": chunked_linear_attention,
    "sort": lambda x, w: x.sort(1).values,
    "running maximum": lambda x, w: x.cummax(1).values,
    "average pooling": lambda x, w: F.avg_pool1d(x.mT, 3, 2).mT,
    "max pooling": lambda x, w: F.max_pool1d(x.mT, 3, 2, 1).mT,
    "triangular solve": solved_by_chunks,
    "repeat": lambda x, w: x.repeat(1, 2, 1).cos().unflatten(1, (2, -1)).sum(1),
    "transposed convolution": lambda x, w: transposed(x, w, stride=2, padding=1, output_padding=1),
    "dilated transposed convolution": lambda x, w: transposed(x, w, dilation=2),
    "nearest upsampling": lambda x, w: upsampled(x, w, "nearest"),
    "bilinear upsampling": lambda x, w: upsampled(x, w, "bilinear"),
}


def collectives(record):
    return [node for node in record.graphs[-1].nodes if node.target in ops.COLLECTIVES]


def _check(program, shapes):
    """Strict, so nothing is gathered for an op. Returns the last record."""
    compiled = cp(program)
    for shape in shapes:
        args = [torch.randn(shape).double().requires_grad_(), (torch.randn(WIDTH, WIDTH) / 4).double().requires_grad_()]
        with recording() as record, cp_compile.measure() as measured:
            actual = results(compiled, args)
        assert_close(actual, results(program, args), 1e-9)
        assert measured.sharded_share > 0.99, str(measured)
        sums = [x.meta["val"].shape for node in record.graphs[-1].nodes if node.target in SUMS for x in node.args[0]]
        assert all(hint(size) <= WIDTH for shape in sums for size in shape), f"an activation was summed: {sums}"
    return record


def _between_attentions(name, lengths=(LENGTH,)):
    def program(x, w):
        return attend(MIXERS[name](attend(x), w) @ w)

    record = _check(program, [(group().size() if name == "RNN" else 1, length, WIDTH) for length in lengths])
    assert len(collectives(record)) <= 16, collectives(record)


@pytest.mark.parametrize("name", [x if x in ("FFT", "sort", "loop over chunks") else slow(x) for x in MIXERS])
def test_a_mixer_between_attentions(pool, name):
    pool.run(3 if name in ("FFT", "sort", "transposed convolution") else 2, _between_attentions, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FFT", "sort", exhaustive("average pooling"), exhaustive("transposed convolution")])
def test_a_mixer_at_changing_lengths(pool, name):
    pool.run(2, _between_attentions, name, (40, 53))


def _without_attention(name):
    def convolutions(x, w):
        picture = F.conv2d(x.mT.unflatten(2, (-1, 4)), w[..., None, None].expand(-1, -1, 3, 3), padding=1)
        return F.conv_transpose2d(picture.tanh(), w[..., None, None].expand(-1, -1, 2, 2), stride=2)

    def spectral(x, w):
        return long_convolution(long_convolution(x @ w, w).tanh() @ w, w) @ w

    def language(x, w):
        return gated_scan(F.embedding(torch.arange(LENGTH)[None] % WIDTH, w) + x, w) @ w

    def depth(x, w):
        return over_depth(F.conv1d(x.mT, w[..., None]).mT, w) @ w

    _check(locals()[name], [(1, LENGTH, WIDTH)])


@pytest.mark.parametrize("name", ["convolutions", *map(slow, ["spectral", "language", "depth"])])
def test_a_program_with_no_attention_is_sharded(pool, name):
    pool.run(2, _without_attention, name)


def _one_row_through_an_rnn():
    def stepped(x, w):
        x, state = attend(x), w[:1]
        for token in range(x.shape[1]):
            state = (state @ w + x[:, token]).tanh()
        return state

    args = [torch.randn(1, 16, WIDTH, requires_grad=True), torch.randn(WIDTH, WIDTH) / 4]
    with pytest.warns(cp_compile.ShardingWarning, match="no sharding rule"), recording() as record:
        actual = results(cp(stepped, strict=False), args)
    assert_close(actual, results(stepped, args))
    assert len(collectives(record)) <= 4, collectives(record)


def test_a_loop_with_nothing_to_trade_gathers_once_and_says_so(pool):
    pool.run(2, _one_row_through_an_rnn)


def _on_one_ranks_tokens():
    def program(x):
        first = attend(x)[:, :4]
        return F.avg_pool1d(first, 2), torch.fft.rfft(first).abs()

    args = [torch.randn(2, LENGTH, WIDTH, requires_grad=True)]
    assert_close(results(cp(program), args), results(program, args))


def test_kernels_that_refuse_an_empty_shard_get_none(pool):
    pool.run(2, _on_one_ranks_tokens)
