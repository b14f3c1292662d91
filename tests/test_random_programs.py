"""Random programs with graph breaks, writes, several outputs and changing sizes.

CP_COMPILE_SEEDS=2000 tries that many, and CP_COMPILE_COMPILER=inductor puts them through Inductor.
"""

import os

import pytest
from oracle import assert_close, cp, recording, results
from random_programs import Program
from ranks import group

SEEDS = range(int(os.environ.get("CP_COMPILE_SEEDS", "12")))
#: A sum of centred values is zero but for rounding, and has no relative error. The inputs are of order 1.
FLOOR = 1e-3


def _run(program):
    """Strict, unless it has a line that may gather."""
    function = program.function()
    compiled = cp(function, fullgraph=not program.is_disrupted, strict=not program.is_disrupted)
    for inputs in program.calls():
        with recording() as record:
            actual = results(compiled, inputs)
        assert_close(actual, results(function, inputs), 1e-9, FLOOR)
        assert {plan.call.group.size for plan in record.attention} == {group().size()}


def _run_tail_eagerly(program):
    """After its first attention, or after half of its lines."""
    cut = len(program.steps) // 2 * (len(program.outputs) % 2)
    if program.steps:
        mixed = program.with_eager_tail(lambda head: cp(head, fullgraph=False, dynamic=False, strict=False), cut)
        for inputs in program.calls():
            assert_close(results(mixed, inputs), results(program.function(), inputs), 1e-9, FLOOR)


@pytest.mark.slow
@pytest.mark.parametrize("run", [_run, _run_tail_eagerly], ids=["compiled", "eager tail"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_matches_one_device(pool, seed, run):
    def failure(program):
        try:
            pool.run(program.ranks, run, program)
        except AssertionError as error:
            return error

    if failure(program := Program.draw(seed)):
        smallest = program.shrunk(failure)
        pytest.fail(f"{smallest.source}\non {smallest.ranks} ranks, at {smallest.shapes}\n{failure(smallest)}")


def test_a_failure_shrinks_to_its_cause():
    program = next(x for x in map(Program.draw, range(0, 800, 8)) if "cumsum(1) / 4" in x.source)
    smallest = program.shrunk(lambda x: "cumsum(1) / 4" in x.source)
    assert (len(smallest.steps), len(smallest.outputs), len(smallest.shapes)) == (1, 1, 1)
