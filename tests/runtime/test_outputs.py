"""What leaves a graph, and how it behaves."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import Block
from oracle import assert_close, check, cp, qkv, recording, results
from ranks import group

import cp_compile
from cp_compile import ShardedTensor, full, shard


def _block():
    return Block(8, 2), torch.randn(2, 19, 8, requires_grad=True)


def _kinds():
    block, x = _block()
    kinds = {}
    for outputs in ("auto", "full", "sharded"):
        for training in (True, False):
            with torch.set_grad_enabled(training):
                out = cp(block, outputs=outputs)(x)
            torch.testing.assert_close(full(out), block(x))
            kinds[outputs, training] = isinstance(out, ShardedTensor)
    return [key for key, is_sharded in kinds.items() if is_sharded]


def test_the_outputs_option(pool):
    assert pool.run(2, _kinds)[0] == [("auto", True), ("sharded", True), ("sharded", False)]


def _eager_uses():
    block, x = _block()
    compiled = cp(block, outputs="sharded")
    with torch.no_grad():
        expected = block(x)

        def saved(out):
            torch.save(out, buffer := io.BytesIO())
            return torch.load(io.BytesIO(buffer.getvalue()))

        for use in (
            lambda out: torch.tensor(out.numpy()),
            lambda out: torch.tensor(out.tolist()),
            lambda out: full(torch.cat([out, out])[:2]),
            lambda out: full(out.to(torch.float64).float()),
            lambda out: out.sort(1).values.gather(1, expected.argsort(1).argsort(1)),
            lambda out: full({"a": [out]})["a"][0],
            torch.from_dlpack,
            copy.deepcopy,
            saved,
        ):
            result = use(compiled(x))
            assert type(result) is torch.Tensor
            torch.testing.assert_close(result, expected)

        out = compiled(x)
        assert out.shape == expected.shape and "ShardedTensor" in repr(out)
        torch.testing.assert_close(out.local, expected[:, out.positions])
        row, alias = out[0], out.detach()
        row.mul_(2)
        out += 1
        expected[0] *= 2
        for same in (out, alias):
            torch.testing.assert_close(full(same), expected + 1)
        torch.testing.assert_close(row, expected[0] + 1)
        torch.testing.assert_close(full(compiled(out)), block(expected + 1))


def test_eager_uses_views_and_writes(pool):
    pool.run(2, _eager_uses)


def _gradients_through_eager_code():
    block, x = _block()

    def around(inner):
        def program(x):
            out = inner(x)
            out[:, 3].zero_()
            return inner(out * 2).transpose(1, 2).square(), inner(out[:, 1:])

        return program

    parameters = dict(block.named_parameters())
    assert_close(results(around(cp(block)), (x,), None, parameters), results(around(block), (x,), None, parameters))


def test_gradients_flow_through_eager_code(pool):
    pool.run(2, _gradients_through_eager_code)


def _alone():
    block, x = _block()
    out = cp(block, gather_timeout=0.5)(x)
    if group().rank() == 0:
        with pytest.raises(cp_compile.RankMismatchError, match=r"cp_compile\.full"):
            out.mean()
    dist.barrier(group())
    torch.testing.assert_close(full(out), block(x))
    if group().rank() == 0:
        torch.testing.assert_close(out.mean(), block(x).mean())


def test_a_gather_on_one_rank_raises_and_harms_nothing(pool):
    pool.run(2, _alone)


def _aliases():
    def program(q, k, v, total):
        out = F.scaled_dot_product_attention(q, k, v)
        total.copy_(out.detach().mean(1, keepdim=True))  # broadcasts over the heads
        return out, out[0], q[0], total

    inputs = [*qkv(19), torch.zeros(2, 4, 19, 8)]
    check(program, *inputs)
    out, row, _, total = cp(program)(*inputs)
    assert total is inputs[3] and type(out) is type(row) is ShardedTensor
    row.detach().zero_()
    assert not full(out)[0].any() and full(out)[1].all()


def test_outputs_keep_their_aliases_and_inputs_their_writes(pool):
    pool.run(2, _aliases)


def _strides():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(19))
    for outputs in ("full", "sharded"):
        out = cp(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), outputs=outputs)(q, k, v)
        expected = F.scaled_dot_product_attention(q, k, v)
        assert out.stride() == expected.stride()
        torch.testing.assert_close(out.transpose(1, 2).view(2, 19, -1), expected.transpose(1, 2).flatten(2))


def test_outputs_keep_eager_strides(pool):
    pool.run(2, _strides)


def _chained():
    blocks = torch.nn.ModuleList(Block(8, 2) for _ in range(2))

    def run(stages, loss, x):
        first = stages[0](x)
        return loss(stages[1](first), first)

    def loss(a, b):
        return (a * b).mean()

    stages, compiled_loss = [cp(block) for block in blocks], cp(loss, compiler="inductor")
    parameters = dict(blocks.named_parameters())
    for length in (19, 20, 33):
        x = torch.randn(2, length, 8, requires_grad=True)
        with torch.profiler.profile() as profile:
            actual = results(lambda x: run(stages, compiled_loss, x), (x,), None, parameters)
        assert_close(actual, results(lambda x: run(blocks, loss, x), (x,), None, parameters))
        events = profile.profiler.kineto_results.events()
        assert length == 19 or length == 20 or not [x for x in events if "gather_output" in x.name()]


@pytest.mark.slow
def test_shards_pass_between_graphs_with_no_gather(pool):
    pool.run(2, _chained)


def _other_backend():
    block, x = _block()

    def around(inner, loss):
        return lambda x: loss(inner(x))

    def loss(out):
        return out[:, 1:].square().mean()

    other = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(results(around(cp(block), other), (x,)), results(around(block, loss), (x,)))


def test_another_backend_takes_a_sharded_tensor(pool):
    pool.run(2, _other_backend)


def _sharded_by_hand():
    linear, x = torch.nn.Linear(8, 8), torch.randn(2, 19, 8, requires_grad=True)
    parameters = dict(linear.named_parameters())
    with recording() as record:
        actual = results(lambda x: cp(linear)(shard(x, 1)), (x,), None, parameters)
    assert_close(actual, results(linear, (x,), None, parameters))
    assert (2, 19, 8) not in record.shapes()
    assert full(shard(x[:, :3], -2)).equal(x[:, :3])
    assert cp(linear)(shard(x[:, :3], -2)).shape == (2, 3, 8)

    sharded = shard(x, 1)
    (gradient,) = torch.autograd.grad(sharded.local.square().sum(), x)
    torch.testing.assert_close(gradient, 2 * x)
    return sharded.positions.tolist()


def test_shard_names_an_axis_where_there_is_no_attention(pool):
    assert pool.run(2, _sharded_by_hand) == [[0, 1, 2, 3, 14, 15, 16, 17, 18], list(range(4, 14))]


def _masks_between_graphs():
    def make(document):
        seen = (document[:, None] == document).tril()
        return seen, torch.where(seen, 0.0, -torch.inf)[None]

    def hide_first(mask):
        mask[1:, 0] = False

    document, inputs = torch.arange(300) // 70, qkv(300, batch=1, heads=1)
    expected, masks = make(document), cp(make)(document)
    document.zero_()  # too late to matter
    assert group().rank() or masks[0].sum() == expected[0].sum()  # one rank alone may look
    for mask, plain in zip(masks, expected):
        with recording() as record:
            out = cp(F.scaled_dot_product_attention)(*inputs, mask)
        record.assert_no_square(300)
        torch.testing.assert_close(full(out), F.scaled_dot_product_attention(*inputs, plain))
    assert masks[1].tolist() == expected[1].tolist() and type(full(masks[1])) is torch.Tensor
    cp(hide_first)(masks[0])
    hide_first(expected[0])
    assert masks[0].equal(expected[0])
    out = cp(F.scaled_dot_product_attention)(*inputs, masks[0])
    torch.testing.assert_close(full(out), F.scaled_dot_product_attention(*inputs, expected[0]))


def test_a_returned_mask_is_not_built_until_it_is_read(pool):
    pool.run(2, _masks_between_graphs)
