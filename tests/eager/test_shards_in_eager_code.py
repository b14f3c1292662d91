"""What users do with returned logits and hidden states stays sharded, forward and backward."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import Block
from oracle import assert_close, attend, cp, qkv, recording, results
from ranks import group

import cp_compile
from cp_compile import ShardedTensor, full, shard

BATCH, LENGTH, WIDTH, VOCABULARY = 2, 48, 8, 64


def log_probabilities(hidden, head, labels):
    logits = F.linear(hidden, head)[:, :-1].double() / 0.7
    chosen = logits.gather(-1, labels[:, 1:, None]).squeeze(-1)
    return (chosen - torch.stack([row.logsumexp(-1) for row in logits])).sum(1)


def entropy(hidden, head, labels):
    pieces = (piece.log_softmax(-1) for piece in F.linear(hidden, head).flatten(0, 1).split(20))
    return torch.cat([-(x.exp() * x).sum(-1) for x in pieces]).reshape(labels.shape).mean()


def cross_entropy(hidden, head, labels):
    logits = F.layer_norm(hidden, (WIDTH,), head[0], head[1]) @ head.T
    return F.cross_entropy(logits.div_(2).view(-1, VOCABULARY), labels.view(-1), ignore_index=3)


def in_pieces(hidden, head, labels):
    pieces = zip(hidden.flatten(0, 1).chunk(3), labels.flatten().chunk(3))
    return sum(F.cross_entropy(F.linear(x, head), y, reduction="sum") for x, y in pieces)


def chosen_tokens(hidden, head, labels):
    return F.cross_entropy(F.linear(hidden[labels > 9], head), labels[labels > 9])


def last_token(hidden, head, labels):
    return F.linear(hidden, head)[:, -1].softmax(-1)


def fused_by_torch(hidden, head, labels):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=16)
    classes = {"weight": torch.arange(1.0, VOCABULARY + 1), "ignore_index": 3}
    return F.linear_cross_entropy(hidden.flatten(0, 1), head, labels.flatten(), options=options, **classes)


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, head):
        ctx.save_for_backward(hidden, head)
        return (hidden @ head.T).logsumexp(-1)

    @staticmethod
    def backward(ctx, grad):
        hidden, head = ctx.saved_tensors
        weights = (hidden @ head.T).softmax(-1).mul_(grad[..., None])
        return weights @ head, weights.flatten(0, 1).T @ hidden.flatten(0, 1)


def custom_function(hidden, head, labels):
    return LogSumExp.apply(hidden, head).mean()


LOSSES = [log_probabilities, entropy, cross_entropy, in_pieces, chosen_tokens, last_token, custom_function]
LOSSES += [fused_by_torch]


def _inputs(length=LENGTH):
    x, head = torch.randn(BATCH, length, WIDTH), torch.randn(VOCABULARY, WIDTH)
    return x.requires_grad_(), head.requires_grad_(), torch.randint(VOCABULARY, (BATCH, length))


def _loss(loss, is_compiled):
    compiled = cp(lambda x, *rest: loss(attend(x), *rest), fullgraph=False) if is_compiled else cp(attend)
    for length in (LENGTH, 57)[: 2 - is_compiled]:
        inputs = _inputs(length)
        with cp_compile.measure() as found:
            actual = results(compiled if is_compiled else lambda x, *rest: loss(compiled(x), *rest), inputs)
        assert_close(actual, results(lambda x, *rest: loss(attend(x), *rest), inputs))
        # The gradient of x is gathered, and at most one more tensor of that size.
        assert found.sharded_share == 1 and found.gathered_bytes <= 2.2 * inputs[0].nbytes, found


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_in_eager_code(pool, loss):
    pool.run(2 + LOSSES.index(loss) % 2, _loss, loss, False)


@pytest.mark.parametrize("loss", [in_pieces, chosen_tokens, fused_by_torch])
def test_a_compiled_loss_in_pieces_or_on_chosen_tokens(pool, loss):
    pool.run(2, _loss, loss, True)


def _into_another_graph(compiler):
    block = Block(WIDTH, 2)

    def around(inner):
        def program(x):
            hidden = inner(x)
            return inner(hidden[:, 3:]), inner(hidden.flip(1) * 2), inner(hidden.mT.contiguous().mT[1:])

        return program

    compiled, parameters = around(cp(block, compiler=compiler)), dict(block.named_parameters())
    for length in (LENGTH, 57):
        inputs = _inputs(length)[:1]
        with recording() as record:
            assert_close(results(compiled, inputs, None, parameters), results(around(block), inputs, None, parameters))
        assert [plan.call.group.size for plan in record.attention] == [2] * 4


@pytest.mark.parametrize(
    "compiler", ["eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
@pytest.mark.slow
def test_results_and_views_go_on_into_a_graph(pool, compiler):
    pool.run(2, _into_another_graph, compiler)


def _gradients_of_plain_tensors():
    x, table = _inputs()[0], torch.randn(LENGTH + 5, WIDTH, requires_grad=True)
    plain = cp(lambda x: attend(x).sin(), outputs="full")(x)
    (shard(x.detach(), 1) * table[:LENGTH] * plain).sum().backward()
    assert type(table.grad) is type(x.grad) is torch.Tensor
    torch.testing.assert_close(table.grad[:LENGTH], (x * plain).sum(0))


def test_the_gradient_of_a_plain_tensor_is_plain(pool):
    pool.run(2, _gradients_of_plain_tensors)


def _disagreeing(how):
    x, _, labels = _inputs()
    hidden, rank = cp(attend)(x), group().rank()
    differing = {"number": lambda: hidden * (1 + rank), "tensor": lambda: hidden * (labels[..., None] + rank)}[how]
    for use in (full, torch.sum, cp(attend), lambda y: y.local.sum().backward()):
        with pytest.raises(cp_compile.RankMismatchError, match="Eager ops on a sharded tensor must be the same"):
            use(differing())


@pytest.mark.parametrize("how", ["number", "tensor"])
def test_ranks_whose_eager_ops_differ_all_raise(pool, how):
    pool.run(2, _disagreeing, how)


def _one_rank_looks():
    x = _inputs()[0].detach()
    with cp_compile.config.patch(gather_timeout=0.5):
        hidden = shard(x, 1)
    last = hidden[:, -1]
    if group().rank() == 0:
        doubled = 2 * hidden[:, 1:]
        assert isinstance(doubled, ShardedTensor) and last[0].equal(x[0, -1])
        torch.testing.assert_close(doubled.local, 2 * x[:, 1:][:, doubled.positions])
        with pytest.raises(cp_compile.RankMismatchError, match=r"cp_compile\.full"):
            doubled.sum()
    dist.barrier(group())
    last[1] = 0
    x[1, -1] = 0
    assert full(hidden).equal(x)


def test_what_one_rank_alone_computes_changes_nothing_for_the_others(pool):
    pool.run(2, _one_rank_looks)


def _large_gather():
    with pytest.warns(cp_compile.ShardingWarning, match=r"aten.sort.* at .*test_shards_in_eager_code.py:\d+"):
        shard(torch.zeros(4, 1 << 21), 0).sort(0)


def test_a_large_gather_is_reported_with_its_line(pool):
    pool.run(2, _large_gather)


def _inference_mode():
    x = _inputs()[0].detach()
    hidden = shard(x, 1)
    with torch.inference_mode():
        for use in (lambda x: x.var(1, unbiased=False), lambda x: F.linear(x[:, 1:].reshape(-1, WIDTH), x[0, 0])):
            torch.testing.assert_close(full(use(hidden)), use(x))


def test_composite_ops_under_inference_mode(pool):
    pool.run(2, _inference_mode)


def _views_as_inputs():
    x = _inputs()[0]
    hidden = shard(x, 1)
    with cp_compile.measure() as found:
        token = cp(lambda token: token.sin())(hidden[:, -1])
    assert not found.gathered_bytes
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (token, x[:, -1].sin())))
    hidden = shard(x.detach(), 1)
    with pytest.raises(NotImplementedError, match="Clone one of them"):
        cp(lambda view, base: view.mul_(2).sum() + base)(hidden[:, 1:], hidden)


def test_a_graph_takes_one_token_alone_and_refuses_a_write_that_an_alias_would_miss(pool):
    pool.run(2, _views_as_inputs)


def _eager_attention(kind):
    q, k, v = qkv(45, kv_heads=2, kv_length=45 if kind == "causal" else 30)
    visible = (torch.arange(30) < torch.tensor([[30], [21]]))[:, None, None]
    options = {"is_causal": True, "scale": 0.7} if kind == "causal" else {"attn_mask": visible}

    def program(q, k, v, shard=lambda x, dim: x):
        k, v = (shard(x, 2) if kind == "causal" else x for x in (k, v))
        return F.scaled_dot_product_attention(shard(q, 2).sin(), k * 2, v, enable_gqa=True, **options).view(8, 45, 8)[
            :, 1:
        ]

    with recording() as record:
        actual = results(functools.partial(program, shard=cp_compile.shard), (q, k, v))
    assert_close(actual, results(program, (q, k, v)))
    assert [plan.call.group.size for plan in record.attention] == [group().size()]


@pytest.mark.parametrize("kind", ["causal", "plain, padded keys"])
def test_attention_in_eager_code(pool, kind):
    pool.run(3, _eager_attention, kind)
