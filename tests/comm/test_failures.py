"""One rank of four goes wrong. The others raise, name it, finish no wrong step, and exit."""

import json
import os
import re
import subprocess
import sys

import failing_job
import pytest


@pytest.fixture(scope="module", params=[pytest.param("gloo", marks=pytest.mark.slow), "like nccl"])
def outcome(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("failures")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, failing_job.__file__, folder, request.param]
    subprocess.run(command, env=environment, check=True, timeout=400)
    codes = json.loads((folder / "codes").read_text())
    return lambda fault, rank: (codes[fault][rank], (folder / f"{fault}.{rank}").read_text())


@pytest.mark.parametrize(
    ("fault", "steps", "error"),
    [
        ("dies", 1, "RankFailureError.*rank 2 has died"),
        ("raises", 1, "RankFailureError.*rank 2 exited with ValueError: a corrupt sample"),
        ("raises_in_forward", 1, "RankFailureError.*rank 2 left a compiled call.*MemoryError: no room"),
        ("raises_in_backward", 1, "RankFailureError.*rank 2 left a compiled call.*backward pass"),
        ("stalls", 1, r"RankFailureError.*after 3 s, rank 2 has not come, and is at .*failing_job\.py:\d+"),
        ("freezes", 1, "RankFailureError.*after 3 s, rank 2 does not answer"),
        ("skips_a_call", 1, "RankMismatchError.*different values on rank 0 and rank 2"),
        ("waits_elsewhere", 1, r"RankFailureError.*rank 2 skipped this call, and waits in barrier at .*failing_job"),
        ("skips_backward", 1, "RankMismatchError.*backward pass.*compiled call on rank 2"),
        ("branches", 1, "RankMismatchError.*rank 2.*same branches"),
        ("gathers_alone", 2, r"RankFailureError.*rank 2 exited with RankMismatchError.*cp_compile\.full"),
    ],
)
def test_the_others_raise_and_exit(outcome, fault, steps, error):
    for rank in (0, 1, 3):
        code, log = outcome(fault, rank)
        assert code == 1 and re.search(error, log) and log.count(" done") == steps, log
    assert "AssertionError" not in outcome(fault, 2)[1]


@pytest.mark.parametrize("fault", ["compiles_slowly", "all_raise"])
def test_these_are_no_failure(outcome, fault):
    for rank in range(4):
        code, log = outcome(fault, rank)
        assert code == 0 and "step 2 done" in log, log


def test_ctrl_c_ends_ranks_that_wait(outcome):
    for rank in range(4):
        code, log = outcome("interrupted", rank)
        assert code not in (0, None) and "KeyboardInterrupt" in log, log
