import sys
import types

import pytest
import torch
from oracle import cp
from ranks import group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import cp_compile
from cp_compile.compat.autograd import are_saved_tensors_copied, recording_within_an_op
from cp_compile.compat.substitution import whenever_traced
from cp_compile.compat.tensors import products_with_rows
from cp_compile.integrations.libraries.substitution import substitute


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def double(x):
    return x * 2


@pytest.mark.parametrize("original", [double, Double, torch.compiler.disable(double)])
def test_a_stand_in_is_for_our_frames_and_may_decline(original):
    substitute(original, lambda x: x * 3 if x.ndim else NotImplemented)
    call, one = getattr(original, "apply", original), torch.ones(1)
    assert cp(lambda x: call(x))(one) == 3
    assert cp(lambda x: call(x) + 0, fullgraph=False)(one[0]) == 2
    assert torch.compile(lambda x: call(x) + 0, backend="eager")(one) == call(one) == 2


def _under_ddp_and_explain():
    seen = []

    def kernel(x):
        return x * 0

    class Model(torch.nn.Linear):
        def forward(self, x):
            return kernel(super().forward(x))

    substitute(kernel, lambda x: x * 0 + 3)
    assert cp(DistributedDataParallel(Model(2, 2), process_group=group()), fullgraph=False)(torch.ones(2)).sum() == 6
    substitute(kernel, lambda x: seen.append(True) or x)
    cp_compile.explain(Model(2, 2), torch.ones(2), world_size=2)
    assert seen


def test_our_backend_is_recognised_behind_its_wrappers(pool):
    pool.run(2, _under_ddp_and_explain)


def test_a_library_is_noticed_in_each_trace_and_before_its_function_is_entered(monkeypatch):
    library = types.ModuleType("a_library")
    exec("def first(x): return x\ndef second(x): return x", vars(library))
    monkeypatch.setitem(sys.modules, "a_library", library)
    pending = []
    whenever_traced("a_library", lambda: pending and substitute(pending.pop(), lambda x: x + 1))
    for function in (library.first, library.second):
        torch.compiler.reset()
        pending.append(function)
        assert cp(lambda x, f=function: f(x))(torch.zeros(1)) == 1


def test_autograd_can_record_within_an_op():
    @torch.library.custom_op("compat_test::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with recording_within_an_op():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.square().sum(), x)[0]

    assert slope(torch.ones(1)) == 2


def test_products_with_rows():
    x, table, index = torch.randn(3, 4), torch.randn(7, 4), torch.randint(7, (3, 5), dtype=torch.int32)
    torch.testing.assert_close(products_with_rows(x, table, index), (table[index] @ x[..., None])[..., 0])


def test_hooks_on_saved_tensors_are_told_from_a_checkpoints():
    seen = []
    checkpoint(lambda x: seen.append(are_saved_tensors_copied()), torch.ones(1), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        seen.append(are_saved_tensors_copied())
    assert seen == [False, True] and not are_saved_tensors_copied()
