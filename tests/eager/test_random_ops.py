"""The random programs, all in eager code after their first line. CP_COMPILE_SEEDS=2000 tries that many."""

import os

import pytest
from oracle import assert_close, results
from random_programs import Program

from cp_compile import shard

SEEDS = range(int(os.environ.get("CP_COMPILE_SEEDS", "200")))


def _run(seeds):
    for program in map(Program.draw, seeds):
        mixed = program.with_eager_tail(lambda head: lambda *args: [shard(head(*args)[0], 1)], 0)
        for inputs in program.calls():
            try:
                assert_close(results(mixed, inputs), results(program.function(), inputs), 1e-9)
            except Exception as error:
                raise AssertionError(f"{program.source}at {program.shapes}") from error


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_views_writes_and_gradients_match_one_device(pool, ranks):
    pool.run(ranks, _run, SEEDS[ranks % 2 :: 2])
