"""Every private torch name that the package uses, and every difference between torch versions."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import GlobalStateSource
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import CompileContext, TracingContext
from torch._guards import detect_fake_mode as _detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake, maybe_get_fake_mode
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._sympy import functions as size_functions
from torch.utils.checkpoint import _StopRecomputationError as StopRecomputation
from torch.utils.weak import WeakIdKeyDictionary

__all__ = [
    "CustomGraphPass",
    "OpOverload",
    "StopRecomputation",
    "aot_autograd",
    "compile_fx",
    "enable_python_dispatcher",
    "inductor_config",
    "is_fake",
    "make_boxed_func",
    "min_cut_rematerialization_partition",
    "pytree",
    "real_tensors",
    "return_and_correct_aliasing",
    "select_decomp_table",
    "size_functions",
]

aten = torch.ops.aten
cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cuda_flash = aten._scaled_dot_product_flash_attention.default
cuda_flash_backward = aten._scaled_dot_product_flash_attention_backward.default
cudnn_attention = aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward.default
resolve_process_group: Callable[..., Any] = _resolve_process_group
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic
check = torch._check
is_batched = torch._C._functorch.is_legacy_batchedtensor
data_attribute = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
without_saved_tensor_hooks = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing
detect_fake_mode: Callable[..., Any] = _detect_fake_mode
next_node = torch._C._autograd._get_sequence_nr
backward_task = torch._C._current_graph_task_id
#: False under ``autograd.grad`` and ``backward(inputs=...)``.
accumulates_all_gradients = torch.autograd._is_checkpoint_valid
active_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module
#: A thread with a frame in one of these modules is compiling.
COMPILERS = {
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.codecache"),
    *("torch._inductor.async_compile", "triton.compiler.compiler", "triton.runtime.autotuner"),
}
fake_mode_of: Callable[[Tensor], Any] = maybe_get_fake_mode


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def library_of(target: Any) -> str | None:
    """The namespace of an operator. None for any other callable."""
    name = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)
    return name and name.split("::")[0]


def version(x: Tensor) -> int:
    """How often `x`'s storage has been written in place."""
    return 0 if x.is_inference() else x._version


def base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def forbid_raw_access(wrapper: Tensor, message: str) -> None:
    """Have code that reads a wrapper's storage raise, where it would follow a null pointer."""
    torch._C._set_storage_data_ptr_access_error_msg(storage_id(wrapper), message)


def compiled_backward(outputs: Sequence[Any], since: int) -> Any:
    """The autograd node of the graph that made `outputs`, behind any views. `since` is `next_node` before the call."""
    pending = [x.grad_fn for x in outputs if isinstance(x, Tensor)]
    while pending:
        node = pending.pop()
        if node is not None and since <= node._sequence_nr() < next_node():
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node
            pending += [following for following, _ in node.next_functions]
    return None


def partitioner_settings() -> dict[str, Any]:
    """Those that decide what the backward pass computes again."""
    settings = torch._functorch.config.get_config_copy()
    return {name: x for name, x in settings.items() if "recomput" in name or name == "activation_memory_budget"}


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def is_wrapper(x: Tensor) -> bool:
    return hasattr(x, "__tensor_flatten__")


def is_foreign_subclass(x: Tensor) -> bool:
    """Whether `x` is a wrapper such as DTensor, whose ops mean something else once unwrapped."""
    return is_wrapper(x) and not type(x).__module__.startswith("cp_compile")


def is_torch_function(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith("torch")


def shares_only_this_rank(name: str, other: str) -> bool:
    """Whether two named process groups cross, as two dimensions of a mesh do."""
    a, b = (set(torch.distributed.get_process_group_ranks(resolve_process_group(x))) for x in (name, other))
    return len(a & b) == 1


#: For each mesh without names, a twin that has some. Making one starts process groups, so it happens once.
_named_meshes = WeakIdKeyDictionary()


def flatten_mesh(mesh: Any) -> Any:
    with real_tensors():
        if not mesh.mesh_dim_names and mesh not in _named_meshes:
            names = tuple(map(str, range(mesh.ndim)))
            _named_meshes[mesh] = type(mesh)(mesh.device_type, mesh.mesh, mesh_dim_names=names)
        return _named_meshes.get(mesh, mesh)._flatten()


def mesh_of(x: Any) -> Any:
    """A DTensor's mesh, which Dynamo may have put behind a stand-in."""
    return getattr(x.device_mesh, "real_obj", x.device_mesh)


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def concatenate_meshes(meshes: Sequence[Any]) -> Any:
    return type(meshes[0])._concatenate(list(meshes))


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(group: Any) -> float:
    """A process group's own, in seconds."""
    given = (getattr(backend, "options", None) for backend in _backends(group))
    return min((x._timeout for x in given if x), default=torch.distributed.default_pg_timeout).total_seconds()


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A process group that only its members need make, and that takes no name from the program's own."""
    dist = torch.distributed
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size, timedelta(0, seconds)))
    return group


def abort(group: Any) -> None:
    """Fail a process group's pending collectives. Gloo ignores ``abort``, but hangs up when a receive times out."""
    group.abort()
    for backend in _backends(group):
        for peer in range(group.size()) if backend.name() == "gloo" else ():
            with contextlib.suppress(RuntimeError):
                if peer != group.rank():
                    backend.recv([torch.empty(1, device="cpu")], peer, 2**31 - 1).wait(timedelta(milliseconds=1))


def collectives_started(name: str) -> int | None:
    """By this rank in the named process group, by any caller. None if it is no member."""
    with contextlib.suppress(RuntimeError, ValueError):
        return resolve_process_group(name)._get_sequence_number_for_group()
    return None


def awaited_collective(frame: Any) -> tuple[str, str] | None:
    """The function's name and the group's, if the frame is one of ``torch.distributed`` that waits for a collective."""
    if frame.f_globals is not vars(torch.distributed.distributed_c10d) or "async_op" not in frame.f_locals:
        return None
    group = frame.f_locals.get("group") or torch.distributed.group.WORLD
    return (frame.f_code.co_name, group.group_name) if group and "work" in frame.f_locals else None


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those whose gradients it averages."""
    return [x for x in ddp._module_parameters if x.requires_grad]


def _fsdp_groups(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
    groups = [] if state is None else getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return filter(None, groups)


def is_freed_after_forward(x: Tensor) -> bool:
    """Whether FSDP2 takes a parameter's memory away when its module returns."""
    groups = (group for module in list(_module_state_mapping) for group in _fsdp_groups(module))
    return any(fsdp_unsharded(p) is x for group in groups if group._reshard_after_forward for p in group.fsdp_params)


def fsdp_parameters(module: Any) -> Iterator[tuple[Any, frozenset[int]]]:
    """FSDP2's record of each parameter that `module` manages, with the ranks that average its gradient."""
    for group in _fsdp_groups(module):
        ranks = frozenset(group.mesh_info.mesh.mesh.flatten().tolist())
        yield from ((record, ranks) for record in group.fsdp_params)


def fsdp_unsharded(record: Any) -> Tensor | None:
    return getattr(record, "_unsharded_param", None)


def has_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def local_part(x: Any) -> Tensor:
    """What this rank stores of a wrapper such as DTensor."""
    return getattr(x, x.__tensor_flatten__()[0][0]) if is_wrapper(x) else x


def gradient_owners(joint: torch.fx.Graph) -> list[int | None]:
    """For each output of a joint graph, the number of the Dynamo input whose gradient it is."""

    def owner(description: Any) -> int | None:
        while hasattr(description, "base"):
            description = description.base
        return getattr(getattr(description, "grad_of", None), "idx", None)

    return list(map(owner, joint.output_node().meta["desc"]))


def uncounted() -> Any:
    """For ops that differ from call to call, which a selective checkpoint around the call must not see."""
    return real_tensors() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def is_tracing() -> bool:
    return torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None


def is_faking() -> bool:
    return torch._guards.active_fake_mode() is not None


def in_backward() -> bool:
    return backward_task() != -1


def hint(size: Any) -> int:
    """The value of a size in the call being compiled, with no guard. A data-dependent one counts as 2."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if value is None else value


def under_its_final_name(x: Any) -> Any:
    """A size whose symbol has been found equal to another. Inductor 2.11 would bind only the old one."""
    if isinstance(x, torch.SymInt) and x.node.expr.is_Symbol and x.node.expr != x.node._expr:
        return x.node.shape_env.create_symintnode(x.node.expr, hint=x.node.hint)
    return x


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """`mode` and Inductor's own options, checked and merged as the default backend does."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def ignoring_checkpoints_without_backward() -> Any:
    """On a graph with no backward pass, torch's pass for checkpoints refuses one that holds dropout."""
    return torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)


def lower_pointwise(op: OpOverload, function: Callable[..., Any], dtype: torch.dtype) -> None:
    """Have Inductor generate `op` inline, as `function` of its scalar ops and of one entry of each operand."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import ops

    pointwise = lowering.make_pointwise(functools.partial(function, ops), override_return_dtype=dtype)
    lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)(pointwise)


def recomputing_cheap_values() -> Any:
    """Have the partitioner redo pointwise work for the backward pass even where a product reads the result."""
    return torch._functorch.config.patch(ban_recompute_materialized_backward=False)


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Add a guard to the frame that Dynamo is compiling."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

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


def saved_for_backward(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """The values that AOTAutograd's partitioner keeps from the forward pass. Inputs do not count."""
    descriptions = joint.output_node().meta["desc"]
    count = sum(x is not None and not x.is_grad() for x in descriptions)
    if count == len(descriptions):
        return []
    forward, _ = min_cut_rematerialization_partition(joint.owning_module, (), num_fwd_outputs=count)
    return [node for node in forward.graph.output_node().args[0][count:] if not is_input_view(node)]


def is_input_view(node: Any) -> bool:
    return node.op == "placeholder" or (getattr(node.target, "is_view", False) and is_input_view(node.args[0]))


def is_last_compile() -> bool:
    """Whether Dynamo will give up on this frame the next time that its guards fail."""
    compile_id = CompileContext.current_compile_id()
    return compile_id is not None and compile_id.frame_compile_id == torch._dynamo.config.recompile_limit - 1


def ends_in_return(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo traced to the end of the function, rather than to a graph break."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is not None and not reason.graph_break


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether a Dynamo input is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) or is_parameter(placeholder)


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


def extra_input(graph: torch.fx.Graph, name: str, example: Any) -> torch.fx.Node:
    """A placeholder in a Dynamo graph for a value that Dynamo does not know of."""
    node = graph.placeholder(name)
    node.meta["example_value"], node._dynamo_source = example, None
    return node


def log_graph(name: str, text: Callable[[], str]) -> None:
    """For tlparse."""
    metadata = {"name": name, "encoding": "string"}
    torch._logging.trace_structured("artifact", metadata_fn=lambda: metadata, payload_fn=text)


@functools.cache
def clamp_passes_ties() -> bool:
    """Whether a value exactly at a clamp's bound gets a gradient."""
    with real_tensors(), torch.inference_mode(False):
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def cpu_has_native(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies half-precision matrices in hardware."""
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T``."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def sdpa_backends() -> tuple[str, ...]:
    """The names of those that ``sdpa_kernel`` leaves enabled, in SDPA's order of preference."""
    return tuple(x.name for x in torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def size_symbols() -> tuple[Any, Callable[[int], Any]]:
    """A fake-tensor mode, and a function from a hint to a new size in it, which may also be 1."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env = ShapeEnv(specialize_zero_one=False, duck_shape=False)

    def symbol(hint: int) -> Any:
        source = ConstantSource(f"size{len(env.var_to_range)}")
        return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)

    return FakeTensorMode(shape_env=env), symbol


def inductor_compile(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Compiles an ATen graph without Dynamo. Nothing checks the guards that this assumes."""
    from torch._functorch import config
    from torch._inductor import compile

    with config.patch(enable_autograd_cache=False):  # torch 2.11 warns that it cannot pickle the key
        return compile(graph, list(inputs), options)


def round_trip(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` rounded to the narrower `dtype`, in a way that Inductor keeps under ``emulate_precision_casts``."""
    narrow = x.to(dtype)
    if torch.__version__ < "2.16" and dtype.itemsize == 2:  # older ones drop a plain pair of casts
        narrow = narrow.view(torch.int16).bitwise_not().bitwise_not().view(dtype)
    return narrow.to(x.dtype)


def unbatched(x: Any) -> Any:
    """Under ``is_grads_batched``, the plain tensor that has the batch as its first dimension."""
    return torch._remove_batch_dim(x, _batch_level(), 0, 0) if isinstance(x, Tensor) and is_batched(x) else x


def batched(x: Tensor) -> Tensor:
    return torch._add_batch_dim(x, 0, _batch_level())


def _batch_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


def in_pipeline_trial() -> bool:
    """Whether ``torch.distributed.pipelining`` is calling a stage only to learn the shapes of its outputs."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_forward_metadata_inference":
        frame = frame.f_back
    return bool(frame)
