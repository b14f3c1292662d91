"""The strings and attributes by which we read Dynamo's graphs. A test fails here when torch changes one."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from cp_compile.compat import dynamo
from cp_compile.kernels.choice import sdpa_backends
from cp_compile.passes.nodes import all_nodes, name_of


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def seen_while_compiling(look, program, *calls):
    """`look` of each graph that Dynamo hands over. Each of `calls` is a tuple of arguments."""
    found = []
    compiled = torch.compile(program, backend=lambda module, _: found.append(look(module)) or module, dynamic=False)
    for args in calls or [(torch.ones(2, 2, requires_grad=True),)]:
        compiled(*args)
    return found


def names_in(program):
    (names,) = seen_while_compiling(lambda module: list(map(name_of, all_nodes(module))), program)
    return names


def with_forward_ad(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


def with_sdpa_kernel(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (with_forward_ad, dynamo.ENTERS_FORWARD_AD),
        (with_sdpa_kernel, dynamo.SETS_SDPA_BACKENDS),
        (lambda x: torch.vmap(torch.sin)(x), dynamo.LEAVES_VMAP),
        (lambda x: x.data * 2, dynamo.data_attribute.__name__),
    ],
)
def test_a_construct_leaves_its_call_in_the_graph(program, name):
    assert name in names_in(program)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    "program", [lambda x: checkpoint(torch.sin, x, use_reentrant=False), lambda x: Doubling.apply(x)]
)
def test_a_body_is_one_that_we_look_into(program):
    assert any(name.startswith(dynamo.INLINED_BODIES) for name in names_in(program))


@pytest.mark.parametrize("name", dynamo.INLINED_BODIES)
def test_a_higher_order_op_exists(name):
    assert getattr(torch.ops.higher_order, name).name() == name


@pytest.mark.parametrize("name", sorted(x for x in dynamo.COMPILERS if x.startswith("torch")))
def test_a_compiler_module_exists(name):
    assert importlib.import_module(name).__name__ == name


def test_inputs_tell_their_source_and_whether_they_are_state():
    def look(module):
        inputs = module.graph.find_nodes(op="placeholder")
        return {dynamo.source_name(x): (dynamo.is_module_state(x), dynamo.is_parameter(x)) for x in inputs}

    norm = torch.nn.BatchNorm1d(2).eval()
    (found,) = seen_while_compiling(look, lambda x: norm(x))
    assert found.pop("L['x']") == (False, False)
    by_attribute = {name.split("'")[-2]: flags for name, flags in found.items()}
    assert (by_attribute["weight"], by_attribute["running_mean"]) == ((True, True), (True, False))


def test_a_graph_break_is_told_from_a_return():
    def program(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert seen_while_compiling(dynamo.ends_in_return, program) == [False, True]


def test_the_last_compile_is_known():
    calls = [(torch.ones(size),) for size in range(2, 7)]
    with torch._dynamo.config.patch(recompile_limit=3):
        assert seen_while_compiling(lambda _: dynamo.is_last_compile(), lambda x: x + 1, *calls) == [False, False, True]


@pytest.mark.parametrize(("users", "expected"), [(8, 20), (5, 5)])
def test_a_new_default_yields_to_the_users_value(users, expected):
    with torch._dynamo.config.patch(recompile_limit=users):
        dynamo.replace_default("recompile_limit", 20)
        assert torch._dynamo.config.recompile_limit == expected


def test_our_guard_forces_a_recompile():
    verdicts, compiles = [True], []

    def backend(module, _):
        compiles.append(dynamo.recompile_unless(lambda: verdicts[-1], "a test"))
        verdicts.append(True)
        return module

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    counts = []
    for verdict in (True, True, False):
        verdicts.append(verdict)
        compiled(torch.ones(2))
        counts.append(len(compiles))
    assert counts == [1, 1, 2]


def test_our_guard_reads_the_symbols_of_each_call():
    compiled_at = []

    def backend(module, inputs):
        (size,) = (x for x in inputs if isinstance(x, torch.SymInt))
        compiled_at.append(size.node.hint)
        dynamo.recompile_unless_sizes(lambda values: (values[0] < 10) == (size.node.hint < 10), [size], "a test")
        return module

    compiled = torch.compile(lambda batch: batch["x"] + 1, backend=backend, dynamic=True)
    for length in (3, 9, 12, 20, 4):
        compiled({"x": torch.ones(length)})
    assert compiled_at == [3, 12]


def test_a_caller_that_compiles_is_noticed():
    seen = []

    @torch.compiler.disable(recursive=False)
    def look():
        seen.append(dynamo.is_dynamo_watching())

    torch.compile(lambda x: (x + 1, look()), backend="eager")(torch.ones(2))
    look()
    assert seen == [True, False]


def test_a_compiled_module_gives_up_its_original():
    module = torch.nn.Linear(2, 2)
    assert dynamo.uncompiled(torch.compile(module, backend="eager")) is module


def test_sdpa_backends_come_in_the_order_that_was_set():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert sdpa_backends() == ("MATH", "FLASH_ATTENTION")
