"""The private attributes of tensors and ops that we read."""

import inspect
import weakref

import pytest
import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from cp_compile import register_rule
from cp_compile.compat import tensors
from cp_compile.passes.sharding.rule import RULES
from cp_compile.passes.sharding.rules.custom import EQUATIONS


@torch.library.custom_op("compat_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize("op", [double, torch.ops.compat_test.double, torch.ops.compat_test.double.default])
def test_each_form_of_an_op_tells_its_name(op):
    register_rule(op, "a -> a")
    assert EQUATIONS.pop("compat_test::double") == "a -> a" and RULES.pop("compat_test::double")


def test_an_op_tells_its_library():
    ops = torch.ops.aten.mm, torch.ops.prims.iota.default, torch.mm
    assert list(map(tensors.library_of, ops)) == ["aten", "prims", None]


def test_a_view_shares_its_storage_and_its_count_of_writes():
    x = torch.ones(4)
    view = x[1:].add_(1)
    assert tensors.view_base(view) is x and tensors.write_count(x) == 1
    assert tensors.storage_id(view) == tensors.storage_id(x) != tensors.storage_id(x.clone())


def test_modes_are_noticed_and_can_be_left():
    seen = []
    make_fx(lambda x: seen.append(tensors.is_tracing()) or x + 1)(torch.ones(1))
    with FakeTensorMode():
        seen.append(tensors.is_faking())
    assert seen == [True, True] and not (tensors.is_tracing() or tensors.is_faking())
    with FlopCounterMode(display=False) as counter, tensors.uncounted():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older caches do not ask")
def test_the_cache_asks_a_subclass_for_its_hash():
    assert "_stable_hash_for_caching" in inspect.getsource(autograd_cache)


def test_a_tensor_owns_its_memory_alone_until_it_is_viewed():
    x = torch.zeros(3)
    assert tensors.is_sole_owner(x)
    view = x[1:]
    assert not tensors.is_sole_owner(x) and not tensors.is_sole_owner(view)
    assert not tensors.is_sole_owner(torch.frombuffer(bytearray(4), dtype=torch.uint8))


def test_a_tensor_with_weak_references_can_be_swapped():
    class Other(torch.Tensor):
        pass

    x, other = torch.zeros(3), torch.Tensor._make_subclass(Other, torch.ones(2))
    reference = weakref.ref(x)
    tensors.swap(x, other)
    assert type(reference()) is Other and x.tolist() == [1, 1] and other.tolist() == [0, 0, 0]
