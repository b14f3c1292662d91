"""Ranks that disagree all raise, and write no gradient."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import GPT, tokens
from oracle import attend, check, cp, qkv, relative_error
from ranks import group

import cp_compile
from cp_compile.comm.group import Group
from cp_compile.comm.heartbeat import INTERVAL


def _disagree(what):
    model, ids, is_odd = GPT(layers=1), tokens(24), group().rank() == 1
    labels, program, options = ids.clone(), model, {}
    if what == "data" and is_odd:
        ids[1, 5] = (ids[1, 5] + 1) % 24
    if what == "order" and is_odd:
        ids = ids.flip(0)
    if what in ("length", "short") and is_odd:
        ids = ids[:, : 23 if what == "length" else 3].contiguous()
    if what == "weights" and is_odd:
        model.norm.weight.data[3] += 1e-4
    if what == "settings" and is_odd:
        options = {"strategy": "all_gather"}
    if what == "labels" and is_odd:
        labels = labels.flip(1)
    if what == "seed":
        torch.manual_seed(group().rank())
        program = torch.nn.Sequential(model, torch.nn.Dropout(0.1))
    if what == "later weights":
        with torch.no_grad():
            for _ in range(2):
                program = cp(model)
                program(ids)
            model.norm.weight.add_(0.1) if is_odd else None
    with pytest.raises(cp_compile.RankMismatchError) as error:
        with torch.set_grad_enabled(what != "later weights"):
            logits = cp(program if what != "later weights" else model, **options)(ids)
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    return str(error.value)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("data", ["L['ids']", "different values", "DistributedSampler"]),
        ("order", ["L['ids']", "different values"]),
        ("length", ["L['ids']", "(2, 24)", "(2, 23)"]),
        ("short", ["L['ids']", "(2, 3)"]),
        ("weights", ["norm", "weight", "manual_seed"]),
        ("later weights", ["norm", "weight"]),
        ("settings", ["same settings"]),
        ("labels", ["operand", "labels"]),
        ("seed", ["generators", "manual_seed"]),
    ],
)
@pytest.mark.parametrize("ranks", [pytest.param("pool", marks=pytest.mark.slow), "queued"])
def test_every_rank_raises(request, ranks, what, words):
    first, *others = request.getfixturevalue(ranks).run(3, _disagree, what)
    assert others == [first] * 2
    assert all(word in first for word in words), first


def _scaled_loss():
    model, ids = GPT(layers=1), tokens(24)
    _, loss = cp(model)(ids, ids)
    with pytest.raises(cp_compile.RankMismatchError, match="gradient"):
        (loss * (1 + group().rank())).backward()
    return model.head.weight.grad


def test_a_loss_scaled_differently_is_caught(pool):
    assert pool.run(2, _scaled_loss) == [None, None]


def _rounded(dtype):
    """As if each rank had timed its own kernel for the code ahead of the graph."""
    x, weight = torch.randn(1, 2, 24, 8).to(dtype), torch.nn.Parameter(torch.randn(8, 8).to(dtype))
    program = cp(lambda x, weight: F.scaled_dot_product_attention(x @ weight, x, x), outputs="full")
    mine = x.nextafter(x * 2) if group().rank() else x
    assert relative_error(program(mine, weight).detach(), program(x, weight).detach()) < 8 * torch.finfo(dtype).eps
    mine = x.clone()
    mine[0, 1, 2, 3] += 0.25 * group().rank()
    with pytest.raises(cp_compile.RankMismatchError, match="input"):
        program(mine, weight)
    with pytest.raises(cp_compile.RankMismatchError, match="parameter"):
        program(x, torch.nn.Parameter(weight.detach() * (1 + group().rank() / 8)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inputs_may_differ_by_rounding_and_no_more(queued, dtype):
    queued.run(2, _rounded, dtype)


class Noisy(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("noise", torch.zeros(8))

    def forward(self, x):
        return attend(F.linear(x + self.noise, self.weight))


def _part_ways(how, words):
    """After four calls that agree, so that no check of parameters is due."""
    x, rank, blocks = torch.randn(1, 2, 16, 8), group().rank(), [Noisy(), Noisy()]
    first, second = (cp(block, outputs="sharded") for block in blocks)
    for _ in range(4):
        a, b = first(x), second(x)
    with pytest.raises(cp_compile.RankMismatchError, match=words):
        if how == "blocks":
            (first, second)[rank](x)
        elif how == "buffers":
            blocks[0].noise.fill_(rank)
            first(x)
        elif how == "shards":
            first((a, b)[rank])
        elif how == "writes":
            first(a.detach().add_(rank))
        elif how == "outputs":
            cp(lambda x: ((h := blocks[0](x)).sum(), h.square().sum()))(x)[rank].backward()
        elif how == "views":
            cp(lambda x: (h := blocks[0](x).sum((1, 2))).T[: len(h.T)])(x).mul(rank).sum().backward()
        elif how == "budgets":
            with torch._functorch.config.patch(activation_memory_budget=1 - rank / 2):
                cp(attend)(x)
        else:
            with torch.autocast("cpu", (torch.float16, torch.bfloat16)[rank], enabled=how == "types" or rank == 1):
                first(x)
    assert blocks[0].weight.grad is None


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("blocks", "same blocks"),
        ("buffers", "noise"),
        ("shards", "a shard of result"),
        ("writes", "eager op differs"),
        ("outputs", r"outputs that is \[0\] on rank 0 but \[1\]"),
        ("views", "gradient of output"),
        ("budgets", "same settings"),
        ("types", "autocast"),
        ("autocast", "autocast"),
    ],
)
def test_ranks_that_part_ways(pool, how, words):
    pool.run(2, _part_ways, how, words)


def _random_mask():
    def program(x):
        document = (torch.rand(600) < 0.01).cumsum(0)
        return F.scaled_dot_product_attention(x, x, x, document[:, None] == document)

    x = torch.randn(1, 1, 600, 4)
    torch.manual_seed(group().rank())
    with pytest.raises(cp_compile.RankMismatchError, match=r"behind a mask.*manual_seed"):
        cp(program)(x)


def test_masks_that_differ_are_caught_before_they_shape_a_message(queued):
    queued.run(2, _random_mask)


def _float_mask():
    def program(x, document):
        return F.scaled_dot_product_attention(x, x, x, document[:, None] == document)

    x, document = torch.randn(1, 1, 1024, 4), torch.ones(1024)
    document[512:] += group().rank() * torch.finfo().eps
    with pytest.raises(cp_compile.RankMismatchError, match="behind a mask"):
        cp(program, strategy="all_gather")(x, document)


def test_floats_that_differ_by_rounding_must_still_give_one_plan(queued):
    queued.run(2, _float_mask)


def _after_a_mismatch():
    x, document = torch.randn(1, 1, 300, 4, requires_grad=True), torch.arange(300) // 100
    masked = cp(lambda x: F.scaled_dot_product_attention(x, x, x, document[:, None] == document))
    with pytest.raises(cp_compile.RankMismatchError):
        (masked, cp(attend))[group().rank()](x)
    check(attend, x)


def test_the_group_goes_on_after_a_mismatch_that_ranks_met_in_different_places(queued):
    queued.run(2, _after_a_mismatch)


def _unused_generators():
    model, ids = GPT(layers=1), tokens(24)
    torch.manual_seed(group().rank())
    torch.testing.assert_close(cp(model)(ids, ids)[1], model(ids, ids)[1])


def test_generators_may_differ_if_the_model_draws_nothing(pool):
    pool.run(2, _unused_generators)


def _dropout(name):
    def program(x):
        y = F.scaled_dot_product_attention(x, x, x)
        return F.dropout(y * 0 + x, 0.5)

    x = torch.ones(1, 2, 32, 64, requires_grad=True)
    out = cp(program, compiler=name)(x)
    out.backward(torch.ones(x.shape))
    local = out.local.detach()
    torch.testing.assert_close(x.grad, cp_compile.full(out))  # the backward pass used the same mask
    return local.tolist(), torch.rand(3).tolist()


@pytest.mark.parametrize("name", ["eager", "inductor"])
def test_dropout_differs_across_shards_and_keeps_generators_in_step(pool, name):
    (first, next_first), (second, next_second) = pool.run(2, _dropout, name)
    kept = torch.tensor([first, second]) > 0
    assert 0.45 < kept.float().mean() < 0.55
    assert 0.45 < (kept[0] == kept[1]).float().mean() < 0.55
    assert next_first == next_second


def _idle_store():
    compiled, x, store = cp(attend), qkv(16)[0], group().get_group_store()
    compiled(x).local.sum().backward()
    heartbeat = Group.of(group()).state.heartbeat
    dist.barrier(group())
    time.sleep(4 * INTERVAL)  # until the questions from the compile have been answered
    questions, keys = heartbeat.store.add("asked", 0), store.num_keys()
    with mock.patch.object(heartbeat, "publish", wraps=heartbeat.publish) as answers:
        for _ in range(20):
            compiled(x).local.sum().backward()
            time.sleep(INTERVAL / 2)
    late = heartbeat.store.add("asked", 0) - questions  # only a rank that has waited long asks
    assert answers.call_count <= late <= 2 and store.num_keys() <= keys + late


def test_a_healthy_job_leaves_the_store_alone(pool):
    pool.run(2, _idle_store)
