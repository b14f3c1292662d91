"""What we read from AOTAutograd's joint graph and from the autograd engine, and the settings that we name."""

import torch
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import checkpoint

from cp_compile.compat import aot, autograd
from cp_compile.compat.dynamo import INHERITED_META
from cp_compile.compat.inductor import inductor_config, inductor_options
from cp_compile.passes.aot import without_inductor
from cp_compile.passes.nodes import value


def seen_in_joint_graph(look, program, *args):
    found = []
    torch.compiler.reset()
    torch.compile(program, backend=lambda *given: without_inductor(*given, lambda x: found.append(look(x))))(*args)
    return found[0]


def test_tangents_and_the_owners_of_gradients():
    def look(joint):
        return [tuple(value(x).shape) for x in aot.tangents(joint)], aot.gradient_owners(joint)

    inputs = torch.ones(3, 1, requires_grad=True), torch.ones(4), torch.ones(4, requires_grad=True)
    assert seen_in_joint_graph(look, lambda a, b, c: a * b * c, *inputs) == ([(3, 4)], [None, 0, None, 2])


def test_nodes_carry_each_key_that_new_ones_inherit():
    layer = torch.nn.Linear(2, 2)

    def program(x):
        with fx_traceback.annotate({"key": True}):
            return checkpoint(layer, layer(x), use_reentrant=False)

    keys = seen_in_joint_graph(lambda joint: {key for x in joint.nodes for key in x.meta}, program, torch.ones(2, 2))
    assert set(INHERITED_META) - keys <= {"autograd_backward"}  # only where the program itself calls autograd


def test_the_partitioner_has_the_settings_that_we_name():
    before = aot.partitioner_settings()
    with aot.recomputing_cheap_values(), aot.ignoring_checkpoints_without_backward():
        assert aot.partitioner_settings() != before
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert aot.partitioner_settings() != before


def test_what_the_partitioner_computes_again():
    def look(joint):
        (sine,) = joint.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        return [sine in aot.recomputed_by_partitioner(joint, never) for never in ([], [sine])]

    def program(x):
        return checkpoint(lambda x: x.sin().square(), x, use_reentrant=False)

    assert seen_in_joint_graph(look, program, torch.ones(4, requires_grad=True)) == [True, False]


def test_inductor_has_the_options_that_we_name():
    assert inductor_options("reduce-overhead", {})["triton.cudagraphs"]
    assert {"joint_custom_pre_pass", "use_joint_graph_passes"} <= inductor_config.get_config_copy().keys()


def test_the_node_of_a_compiled_graph_is_found_behind_a_view():
    torch.compiler.reset()
    x, since = torch.ones(2, 2, requires_grad=True), autograd.next_node()
    result = torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
    assert autograd.compiled_backward([result.T], since) is result.grad_fn
    assert autograd.compiled_backward([result.T], autograd.next_node()) is None


def test_a_backward_pass_tells_its_kind():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x.sin()
    y.register_hook(
        lambda grad: seen.append(
            (autograd.in_backward(), autograd.accumulates_all_gradients(), autograd.is_batched(grad))
        )
    )
    y.backward(torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(True, True, False), (True, False, True)] and not autograd.in_backward()


def test_both_kinds_of_hook_are_seen():
    plain, before, after = (torch.ones(1, requires_grad=True) for _ in range(3))
    before.register_hook(lambda grad: grad)
    after.register_post_accumulate_grad_hook(lambda x: None)
    assert list(map(autograd.has_hooks, (plain, before, after))) == [False, True, True]
