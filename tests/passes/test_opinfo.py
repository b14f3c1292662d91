"""PyTorch's own samples of its operators, with the input sharded along each long dimension.

Every fortieth operator is tried. CP_COMPILE_OPS=all tries them all.
"""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
from oracle import cp
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import cp_compile

PARTS = 40
#: The samples' sides are mostly 5 or 10.
SHORTEST = 4
#: Of each operator, spread over its samples.
MOST_SAMPLES = 2


def outcome(function, sample, prepare=lambda x: x):
    """The outputs, the input afterwards, and its gradient."""
    x, args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs))
    given = prepare(x.requires_grad_().clone())
    outputs = [y for y in tree_leaves(function(given, *args, **kwargs)) if isinstance(y, torch.Tensor)]
    found = [y.detach().to_dense() for y in cp_compile.full([*outputs, given])]
    if trained := [y for y in outputs if y.requires_grad and y.layout == torch.strided]:
        upstream = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in trained]
        found += torch.autograd.grad(trained, x, upstream, materialize_grads=True)
    return found


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


def works(function, sample, expected):
    """Whether it runs, and gives `expected`."""
    with contextlib.suppress(Exception):
        assert_same(outcome(function, sample), expected)
        return True
    return False


def samples_of(op):
    """Those with a long dimension that run eagerly, and give the same each time."""
    found = []
    for sample in op.sample_inputs("cpu", torch.float64):
        x = sample.input
        if isinstance(x, torch.Tensor) and x.dtype == torch.float64 and x.layout == torch.strided:
            found += [sample] if x.numel() and max(x.shape, default=0) >= SHORTEST else []
    for sample in found[::-1][:: max(1, -(-len(found) // MOST_SAMPLES))]:
        with contextlib.suppress(Exception):
            expected = outcome(op.op, sample)
            if not works(op.op, sample, expected):
                continue
            yield sample, expected


def sweep(op, is_compiled):
    """The number of cases that match. One that plain torch.compile gets wrong too does not count."""

    def program(*args, **kwargs):
        return op.op(*args, **kwargs)

    count = 0
    for sample, expected in list(samples_of(op)):
        for dim in [dim for dim, size in enumerate(sample.input.shape) if size >= SHORTEST]:
            if is_compiled:
                torch.compiler.reset()
            try:
                compiled = cp(program, fullgraph=False, strict=False) if is_compiled else program
                assert_same(outcome(compiled, sample, lambda x, dim=dim: cp_compile.shard(x, dim)), expected)
                count += 1
            except Exception as error:
                torch.compiler.reset()
                peer = torch.compile(program, backend="aot_eager_decomp_partition") if is_compiled else program
                # Autograd has formulas of its own for subclasses, which it also takes under any mode.
                with contextlib.nullcontext() if is_compiled else FlopCounterMode(display=False):
                    is_ours = works(peer, sample, expected)
                if is_ours:
                    raise AssertionError(f"{op.full_name} along {dim}: {sample.summary()}") from error
    return count


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # Dynamo does not trace the wrapper that seeds a random operator, and an empty tensor has no values.
    is_random = lambda op: "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())  # noqa: E731
    return [
        op for op in op_db if op.supports_dtype(torch.float64, "cpu") and "empty" not in op.name and not is_random(op)
    ]


def _part(number, is_compiled):
    with (
        mock.patch("cp_compile.passes.sharding.decisions.MIN_TOKENS_PER_RANK", SHORTEST // 2),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return sum(sweep(op, is_compiled) for op in operators()[number::PARTS])


@pytest.mark.slow
@pytest.mark.parametrize("number", range(PARTS if os.environ.get("CP_COMPILE_OPS") == "all" else 1))
@pytest.mark.parametrize("is_compiled", [True, False], ids=["compiled", "eager"])
def test_operators_on_a_sharded_input(pool, number, is_compiled):
    assert min(pool.run(2, _part, number, is_compiled)) > 5
