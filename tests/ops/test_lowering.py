"""The random numbers that Inductor generates inline, on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from oracle import cp
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import cp_compile
from cp_compile import ops

#: Not a multiple of a vector's length, so the loop has a tail.
COUNT = 2**16 + 3
SEED = torch.tensor(0x1234_5678_9ABC_DEF1)


@pytest.fixture(scope="module")
def draw():
    compiled = torch.compile(lambda seed, index: ops.uniform(seed, index), dynamic=False)
    _, (code,) = run_and_get_code(compiled, SEED, torch.arange(COUNT))
    assert "async_compile.cpp" in code and "= torch.ops.cp_compile.uniform" not in code
    return compiled


@pytest.mark.parametrize("seed", [0, int(SEED), 2**62 - 1])
def test_numbers_are_those_of_the_op_wherever_an_index_stands(draw, seed):
    seed = torch.tensor(seed)
    index = torch.randint(2**63 - 1, [COUNT], generator=torch.Generator().manual_seed(0))
    numbers = draw(seed, index)
    assert torch.equal(numbers, ops.uniform(seed, index))
    assert torch.equal(draw(seed, index.flip(0)), numbers.flip(0))


@pytest.mark.parametrize("distance", [1, 2**31, 2**32, 2**33, 2**62])
def test_indices_at_a_distance_give_unrelated_numbers(draw, distance):
    near, far = (draw(SEED, torch.arange(COUNT) + start) for start in (0, distance))
    assert (near == far).sum() <= 1
    assert torch.corrcoef(torch.stack([near, far]))[0, 1].abs() < 4 / COUNT**0.5


@pytest.mark.parametrize("step", [1, 2**32])
def test_numbers_are_uniform(draw, step):
    numbers = draw(SEED, torch.arange(COUNT) * step).sort().values
    assert numbers[0] >= 0 and numbers[-1] < 1
    # Kolmogorov and Smirnov's test, at a level of 0.001.
    assert (numbers - torch.arange(COUNT) / COUNT).abs().max() < 1.95 / COUNT**0.5


def _checkpointed_dropout():
    def program(x):
        y = F.scaled_dot_product_attention(x, x, x)
        return checkpoint(lambda y: F.dropout(y, 0.5), y * 0 + x, use_reentrant=False)

    for compiler in ("eager", "inductor"):
        x = torch.ones(1, 2, 32, 64, requires_grad=True)
        out = cp(program, compiler=compiler)(x)
        out.backward(torch.ones(x.shape))
        assert torch.equal(x.grad, cp_compile.full(out))
        assert 0.45 < (x.grad > 0).float().mean() < 0.55


def test_dropout_under_a_checkpoint_is_recomputed_with_the_same_mask(pool):
    pool.run(2, _checkpointed_dropout)
