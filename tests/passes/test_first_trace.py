"""A warm start reads what the first trace found from disk."""

import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
from oracle import assert_close, attend, cp, results

from cp_compile.comm.state import process_state
from cp_compile.passes import aot
from cp_compile.runtime.warnings import Warned


def _starts():
    def program(x):
        return attend(x), torch.linalg.qr(attend(x)[0, 0]).R.abs()

    def start(*lengths):
        """The number of first traces, whether the fallback is reported, and for each length whether it is sharded."""
        torch.compiler.reset()
        process_state.part(Warned).clear()
        compiled, are_sharded = cp(program, compiler="inductor", strict=False, dynamic=True, outputs="sharded"), []
        with (
            mock.patch.object(aot, "inspect", wraps=aot.inspect) as traces,
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            for x in (torch.randn(1, 1, length, 3) for length in lengths):
                assert_close(results(compiled, [x]), results(program, [x]))
                are_sharded.append(hasattr(compiled(x)[0], "local"))
        return traces.call_count, any("linalg_qr" in str(x.message) for x in said), are_sharded

    def without_inductor(module, inputs, run, *_):
        return aot.without_inductor(module, inputs, run)

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        with mock.patch.object(aot, "with_inductor", without_inductor):
            assert start(40) == (1, True, [True])
        with mock.patch.object(aot, "with_inductor", lambda *args: _unreported(without_inductor, *args)):
            assert start(53) == (0, True, [True])
            assert start(53, 6) == (1, True, [True, False])


def _unreported(compile_graph, *args):
    """As when Inductor finds the graph in its cache."""
    with warnings.catch_warnings(action="ignore"):
        return compile_graph(*args)


@pytest.mark.slow
def test_a_warm_start_skips_the_first_trace_and_still_reports_and_guards(pool):
    pool.run(2, _starts)
