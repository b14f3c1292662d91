"""Tensors and ops: subclasses, fake tensors, storages and dispatch modes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode as _detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, maybe_get_fake_mode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "is_fake",
    "pytree",
    "real_tensors",
    "return_and_correct_aliasing",
]

#: Builds of torch without CUDA can guard a storage only against writes.
GUARDS_READS = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
detect_fake_mode: Callable[..., Any] = _detect_fake_mode
fake_mode_of: Callable[[Tensor], Any] = maybe_get_fake_mode


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def library_of(target: Any) -> str | None:
    """The namespace of an operator. None for any other callable."""
    name = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)
    return name and name.split("::")[0]


def write_count(x: Tensor) -> int:
    """How often `x`'s storage has been written in place."""
    return 0 if x.is_inference() else x._version


def view_base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def forbid_raw_access(wrapper: Tensor, message: str) -> None:
    """Have code that reads a wrapper's storage raise, where it would follow a null pointer."""
    if GUARDS_READS:
        torch._C._set_storage_data_ptr_access_error_msg(storage_id(wrapper), message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(wrapper)


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def is_sole_owner(x: Tensor) -> bool:
    """Whether no other tensor, array or process shares its memory."""
    storage = x.untyped_storage()
    is_lent = not storage.resizable() or (x.is_cpu and storage.is_shared())
    return not is_lent and torch._C._storage_Use_Count(storage._cdata) == 2  # the other user is `storage`


def swap(x: Tensor, other: Tensor) -> None:
    """Each becomes the other. Torch's own refuses a tensor with weak references, which Dynamo keeps to every input."""
    x.__class__, other.__class__ = other.__class__, x.__class__
    vars(x).update(vars(other))
    torch._C._swap_tensor_impl(x, other)  # type: ignore[attr-defined]


def is_wrapper(x: Tensor) -> bool:
    return hasattr(x, "__tensor_flatten__")


def is_foreign_subclass(x: Tensor) -> bool:
    """Whether `x` is a wrapper such as DTensor, whose ops mean something else once unwrapped."""
    return is_wrapper(x) and not type(x).__module__.startswith("cp_compile")


def is_torch_function(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith("torch")


def local_part(x: Any) -> Tensor:
    """What this rank stores of a wrapper such as DTensor."""
    return getattr(x, x.__tensor_flatten__()[0][0]) if is_wrapper(x) else x


def uncounted() -> Any:
    """For ops that differ from call to call, which a selective checkpoint around the call must not see."""
    return real_tensors() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def is_tracing() -> bool:
    return torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None


def is_faking() -> bool:
    return torch._guards.active_fake_mode() is not None


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Into ATen's core ops."""
    aten = torch.ops.aten
    more = [aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.native_layer_norm_backward]
    more += [aten.index_select, aten.index_copy]
    return {**torch._decomp.core_aten_decompositions(), **torch._decomp.get_decompositions(more)}


def like_on_fake_device(x: Tensor, mode: Any) -> Tensor:
    """A fake tensor with the sizes, strides, offset, dtype and device of `x`."""
    extent = x.storage_offset() + 1 + sum(stride * max(size - 1, 0) for size, stride in zip(x.shape, x.stride()))
    meta = torch.empty(extent, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), x.storage_offset())
    return FakeTensor(mode, meta, x.device)


def run_kernel_of(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """One of our ops' own function, so that a dispatch mode sees the ops within."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether it has no kernel of its own, and only calls other ops."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def products_with_rows(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """``x[i] @ table[index[i, j]]`` with no copy of the rows. It is the gradient of an embedding bag's weights."""
    bags = torch.arange(len(index), dtype=index.dtype, device=index.device)
    place = index.flatten(), bags * index.shape[1], bags.repeat_interleave(index.shape[1])
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(x, table, *place, 0).view(index.shape)
