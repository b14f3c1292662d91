"""Dynamo: its guards, its settings and what it notes on a graph."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._guards import CompileContext, TracingContext

maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic
data_attribute = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
without_saved_tensor_hooks = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing
#: A thread with a frame in one of these modules is compiling.
COMPILERS = {
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.codecache"),
    *("torch._inductor.async_compile", "triton.compiler.compiler", "triton.runtime.autotuner"),
    "cp_compile.prefixes.variants",
}


#: Higher-order ops whose bodies AOTAutograd traces into the one joint graph.
INLINED_BODIES = ("tag_activation_checkpoint", "autograd_function_apply", "wrap", "dynamo_bypassing_wrapper")
#: The functions by which a graph enters forward-mode AD, enters or leaves ``sdpa_kernel``, and leaves ``vmap``.
ENTERS_FORWARD_AD, SETS_SDPA_BACKENDS, LEAVES_VMAP = "_enter_dual_level", "_sdpa_kernel", "_remove_batch_dim"
#: What a new node takes from the node it stands in for: its source line, pass and checkpoint policy.
INHERITED_META = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "seq_nr", "custom"),
    *("partitioner_tag", "autograd_backward", "recompute", "ac_graph_id"),
)


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Add a guard to the frame that Dynamo is compiling."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def recompile_unless_sizes(holds: Callable[[list[int]], bool], sizes: Sequence[Any], description: str) -> None:
    """The same for a test of symbols, which is given their values once all other guards have passed."""

    def install(builder: Any, guard: Any) -> None:
        sources = [size.node.shape_env.var_to_sources[size.node._expr][0].name for size in sizes]
        code, scope = f"holds([{', '.join(sources)}])", {**_get_closure_vars(), "holds": holds}
        builder.add_python_lambda_leaf_guard_to_root([code], [description], scope)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def allow_guards_on_marked_sizes() -> None:
    """``mark_dynamic`` with a range forbids any guard that intervals cannot prove, as that a shard has tokens."""
    from torch.fx.experimental.symbolic_shapes import RelaxedUnspecConstraint, StrictMinMaxConstraint

    context: Any = TracingContext.try_get()
    for fake in (context and context.fake_mode.shape_env.tracked_fakes) or ():
        constraints = getattr(fake.symbolic_context, "constraint_sizes", None) or []
        for dim, constraint in enumerate(constraints):
            if isinstance(constraint, StrictMinMaxConstraint):
                constraints[dim] = RelaxedUnspecConstraint(warn_only=False)


def is_compiling_autograd() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def is_dynamo_watching() -> bool:
    """Whether a function called now would be compiled, because a caller is."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def unlimited_recompiles() -> Any:
    return torch._dynamo.config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30)


def replace_default(setting: str, value: Any) -> None:
    """Set one of Dynamo's settings, unless the user has changed it."""
    config: Any = torch._dynamo.config
    if getattr(config, setting) == config._config[setting].default:
        setattr(config, setting, value)


def is_last_compile() -> bool:
    """Whether Dynamo will give up on this frame the next time that its guards fail."""
    compile_id = CompileContext.current_compile_id()
    return compile_id is not None and compile_id.frame_compile_id == torch._dynamo.config.recompile_limit - 1


def ends_in_return(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo traced to the end of the function, rather than to a graph break."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is not None and not reason.graph_break


def graph_break(module: torch.fx.GraphModule) -> str | None:
    """Where and why the graph ends, if it ends early."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    places = [f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack]
    return f"{places[-1] if places else 'an unknown line'} ({reason.reason.splitlines()[0]})"


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its ``forward`` with its hooks, which is what ``Module.compile`` compiles."""
    return module._call_impl


def compiled_call(module: torch.nn.Module) -> Any:
    """What ``Module.compile`` has put in the place of the module's call, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Copies and pickles of the module leave it out."""
    module._compiled_call_impl = call


@contextlib.contextmanager
def replacing_hooks(module: torch.nn.Module, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Have one `hook` run in the place of all forward hooks that have this name. Only the first of those comes back."""
    hooks = module._forward_hooks
    keys = [key for key, each in hooks.items() if getattr(each, "__name__", "") == name]
    for key in keys[1:]:
        del hooks[key]
    original = {key: hooks[key] for key in keys[:1]}
    hooks.update(dict.fromkeys(original, hook))
    try:
        yield
    finally:
        hooks.update(original)


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether a Dynamo input is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) or is_parameter(placeholder)


def is_buffer(placeholder: torch.fx.Node) -> bool:
    return "._buffers[" in source_name(placeholder)


def assume_static_address(placeholder: torch.fx.Node) -> None:
    """CUDA graphs then write to the input where it is, and are recorded again if it moves."""
    placeholder.meta["tensor_dict"] = placeholder.meta.get("tensor_dict", {}) | {
        "_dynamo_static_input_type": "unguarded"
    }


def is_parameter(placeholder: torch.fx.Node) -> bool:
    return isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)


def source_name(placeholder: torch.fx.Node) -> str:
    """The Python expression through which Dynamo reached an input."""
    source = getattr(placeholder, "_dynamo_source", None)
    return str(source.name if source else placeholder.name)


def detach_graph(module: torch.fx.GraphModule) -> None:
    """Give `module` a copy of its graph. Dynamo reads the inputs of the original again after compiling."""
    inputs = module.graph.find_nodes(op="placeholder")
    module.graph = copy.deepcopy(module.graph)
    for old, new in zip(inputs, module.graph.find_nodes(op="placeholder")):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    body = next(node for node in module.graph.nodes if node.op != "placeholder")
    for node in module.graph.find_nodes(op="placeholder"):  # in a piece that DDP has cut, some come late
        body.prepend(node)


def copied_module(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """With copies of its graph and of its subgraphs, which a compiler may write to."""
    copied = torch.fx.GraphModule(module, torch.fx.Graph())
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            part = getattr(module, node.target)
            setattr(copied, node.target, copied_module(part) if isinstance(part, torch.fx.GraphModule) else part)
    copied.graph = copy.deepcopy(module.graph)
    return copied


def extra_input(graph: torch.fx.Graph, name: str, example: Any) -> torch.fx.Node:
    """A placeholder in a Dynamo graph for a value that Dynamo does not know of."""
    node = graph.placeholder(name)
    node.meta["example_value"], node._dynamo_source = example, None
    return node


def log_graph(name: str, text: Callable[[], str]) -> None:
    """For tlparse."""
    metadata = {"name": name, "encoding": "string"}
    torch._logging.trace_structured("artifact", metadata_fn=lambda: metadata, payload_fn=text)
