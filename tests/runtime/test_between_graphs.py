"""A sharded tensor in eager code: after graph breaks, through views and through its memory."""

import pytest
import torch
from models import causal_lm, tokens
from oracle import assert_as_exact, assert_close, attend, check, cp, recording, results
from ranks import group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_compile
from cp_compile import full, shard
from cp_compile.compat.tensors import GUARDS_READS


def masked_write(x, n):
    h, chosen = attend(x) * 2, x[..., 0] > 0
    h[chosen] = x[chosen]
    return h


def backward_within(x, n):
    leaf = x.detach().requires_grad_()
    h = attend(leaf)
    torch._dynamo.graph_break()
    h.sin().sum().backward()
    return leaf.grad


def checkpoint_after_break(x, n):
    """With shards of different sizes."""
    h = attend(x[:, 1:])
    torch._dynamo.graph_break()
    return checkpoint(lambda t: attend(t).tanh(), h, use_reentrant=False)


BREAKS = {
    "checkpoint": checkpoint_after_break,
    "computed token": lambda x, n: attend(x)[:, n],
    "computed crop": lambda x, n: attend(x)[:, :n],
    "recurrent": lambda x, n: torch.rnn_tanh_cell(attend(x)[int(n) % 2], x[0], torch.eye(8), torch.eye(8)),
    "masked write": masked_write,
    "list": lambda x, n: torch.tensor(attend(x).tolist()),
    "numpy": lambda x, n: torch.from_numpy(attend(x).detach().numpy() * 2),
    "nonzero": lambda x, n: (h := attend(x))[h > 0],
    "backward": backward_within,
}


def _break(name):
    gru = torch.nn.GRU(8, 8)
    program = BREAKS.get(name, lambda x, n: gru(attend(x))[0])
    check(program, torch.randn(2, 16, 8, requires_grad=True), torch.tensor(5), fullgraph=False, strict=False)


@pytest.mark.parametrize("name", [*BREAKS, "GRU"])
def test_an_op_that_breaks_the_graph(pool, name):
    pool.run(2, _break, name)


def _activation():
    x = torch.randn(1, 2, 16, 8, requires_grad=True)
    return cp(attend)(x), attend(x).detach()


def _memory():
    h, expected = _activation()
    assert h.contiguous().data_ptr() == h.detach()[0].data_ptr() != 0
    h.data = h.data.clamp(-0.1, 0.1)
    torch.testing.assert_close(full(h), expected.clamp(-0.1, 0.1))
    plain, (h, _) = torch.zeros_like(expected), _activation()
    plain.data = h.detach()
    with pytest.raises(RuntimeError, match=r"cp_compile\.full" if GUARDS_READS else "data pointer"):
        plain.sum() if GUARDS_READS else plain.zero_()
    h, expected = _activation()
    with torch.inference_mode():
        torch.testing.assert_close(h[:, :, -1].sum(), expected[:, :, -1].sum())


def test_its_address_its_data_and_inference_mode(pool):
    pool.run(2, _memory)


def _views():
    (h, expected), loss = _activation(), cp(lambda h: h.square().mean())
    full(h)
    if group().rank() == 0:
        torch.testing.assert_close(h[0], expected[0])
    with recording() as record:
        torch.testing.assert_close(loss(h), expected.square().mean())
    assert (1, 2, 16, 8) not in record.shapes()
    h.detach()[0, 1].numpy()[:] = 3  # no version counts this
    expected[0, 1] = 3
    torch.testing.assert_close(loss(h), expected.square().mean())


def test_one_rank_may_read_a_view_and_no_write_through_one_is_lost(pool):
    pool.run(2, _views)


INPUT_OPS = {
    "zero_": lambda x: attend(x).zero_() + x,
    "zero_ of the input": lambda x: x.zero_() + 1,
    "fill": lambda x: torch.fill(x, 2.0) * attend(x),
    "T": lambda x: x[0].T * 2,
    "mT": lambda x: x.mT * 2,
    "float8 token": lambda x: attend(x).to(torch.float8_e4m3fn)[:, 3].float(),
}


def _input_op(name):
    x = torch.randn(2, 16, 8)
    torch.testing.assert_close(full(cp(INPUT_OPS[name])(shard(x, 1))), INPUT_OPS[name](x.clone()))


@pytest.mark.parametrize("name", INPUT_OPS)
def test_an_op_on_a_sharded_input(pool, name):
    pool.run(2, _input_op, name)


def _outputs_cast_under_ddp():
    from accelerate.utils import convert_outputs_to_fp32

    model, ids = (
        causal_lm(vocab_size=16384, hidden_size=32, num_hidden_layers=1, use_cache=False),
        tokens(256, 1, 16384),
    )

    def step(program):
        model.zero_grad()
        loss = program(input_ids=ids, labels=ids).loss
        loss.backward()
        return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}

    exact = step(model)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    on_one_device = step(model)
    with recording() as record:
        actual = step(cp(DistributedDataParallel(model, process_group=group()), fullgraph=False, strict=False))
    assert_as_exact(actual, on_one_device, exact)
    assert record.attention[0].call.group.size == 2


def test_ddp_with_accelerates_cast_of_the_outputs(pool):
    pool.run(2, _outputs_cast_under_ddp)


def _ahead_of_attention():
    weight = torch.randn(8, 8, requires_grad=True)

    def program(x, weight):
        hidden = (x @ weight).tanh()
        torch._dynamo.graph_break()
        return attend(hidden).sum()

    compiled, shares = cp(program, fullgraph=False), []
    for length in (32, 32, 41):
        inputs = torch.randn(2, length, 8), weight
        with cp_compile.measure() as found:
            actual = results(compiled, inputs)
        assert_close(actual, results(program, inputs))
        shares.append(found.sharded_share)
    assert shares[0] < 1 == shares[1] == shares[2]


def test_a_graph_ahead_of_the_first_attention_is_sharded_from_its_second_call(pool):
    pool.run(2, _ahead_of_attention)


def _view_of_an_input():
    x = torch.randn(2, 16, 8)
    hidden = shard(x, 1)
    with cp_compile.measure() as found:
        view, total = cp(lambda h: (h[:, 1:].mT, h.sum()))(hidden)
        view.zero_()
    torch.testing.assert_close(total, x.sum())
    assert not found.gathered_bytes and full(hidden).equal(x * (torch.arange(16) == 0)[:, None])


def test_a_returned_view_of_a_sharded_input_stays_sharded_and_a_view(pool):
    pool.run(2, _view_of_an_input)
