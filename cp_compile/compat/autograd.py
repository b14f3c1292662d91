"""The autograd engine: which pass is running, and how."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from cp_compile.compat.tensors import real_tensors

StopRecomputation = _StopRecomputationError

is_batched = torch._C._functorch.is_legacy_batchedtensor
next_node = torch._C._autograd._get_sequence_nr
backward_task = torch._C._current_graph_task_id
#: False under ``autograd.grad`` and ``backward(inputs=...)``.
accumulates_all_gradients = torch.autograd._is_checkpoint_valid


def in_backward() -> bool:
    return backward_task() != -1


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


def has_hooks(x: Tensor) -> bool:
    """Other than ours."""
    return bool(x._post_accumulate_grad_hooks) or not all(map(_is_ours, (x._backward_hooks or {}).values()))


def is_gradient_watched(x: Tensor) -> bool:
    """By the user. FSDP2's hooks only wait for it."""
    hooks = (getattr(hook, "func", hook) for hook in (x._backward_hooks or {}).values() if not _is_ours(hook))
    return x.retains_grad or not all(str(getattr(x, "__module__", "")).startswith("torch.distributed.") for x in hooks)


def hook_once(x: Tensor, hook: Callable[..., Any]) -> None:
    """Give `x` a gradient hook, unless it has one of ours."""
    if not any(map(_is_ours, (x._backward_hooks or {}).values())):
        x.register_hook(torch.utils.hooks.unserializable_hook(_Hook(hook)))


class _Hook(functools.partial[Any]):
    pass


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, _Hook)


def unbatched(x: Any) -> Any:
    """Under ``is_grads_batched``, the plain tensor that has the batch as its first dimension."""
    return torch._remove_batch_dim(x, _batch_level(), 0, 0) if isinstance(x, Tensor) and is_batched(x) else x


def batched(x: Tensor) -> Tensor:
    return torch._add_batch_dim(x, 0, _batch_level())


def _batch_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


@functools.cache
def clamp_passes_ties() -> bool:
    """Whether a value exactly at a clamp's bound gets a gradient."""
    with real_tensors(), torch.inference_mode(False):
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def follows_eager_attention(inputs: Sequence[Any], excused: Container[int] = ()) -> bool:
    """Whether autograd has recorded one of PyTorch's fused attention ops on the way to these.

    The nodes with an `excused` number, as `next_node` counts, do not count.
    """
    pending = [x.grad_fn for x in inputs if isinstance(x, Tensor) and x.grad_fn]
    seen = set(pending)
    for node in pending:
        if node.name().startswith("ScaledDotProduct") and node._sequence_nr() not in excused:
            return True
        earlier = {x for x, _ in node.next_functions if x is not None} - seen
        seen |= earlier
        pending += earlier
    return False


@contextlib.contextmanager
def recording_within_an_op() -> Iterator[None]:
    """The dispatcher has switched autograd off by the time that a custom op's kernel runs."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def are_saved_tensors_copied() -> bool:
    """Whether hooks other than a checkpoint's take what autograd saves, as to offload it."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


#: The nodes of FSDP2's function that waits for its inputs' gradients, and of a reentrant checkpoint.
_FSDP_NODE, CHECKPOINT_NODE = "RegisterPostBackwardFunctionBackward", "CheckpointFunctionBackward"


def origins(x: Tensor) -> list[Any]:
    """Autograd's nodes that the gradient of `x` reaches through copies, casts, scalings and sums.

    Those that get its sum over the first dimension are left out.
    """
    found, pending = [], [(x.grad_fn, x.output_nr)]
    node: Any
    for node, number in pending:
        name, edges = node.name(), [edge for edge in node.next_functions if edge[0] is not None]
        is_scaling = name == "MulBackward0" and node.next_functions[1][0] is None and node._saved_other.numel() == 1
        is_alias = name == "ViewBackward0" and tuple(node._saved_self_sym_sizes) == x.shape
        if name == _FSDP_NODE:
            pending.append(node.next_functions[number])
        elif is_scaling or is_alias or name in ("ToCopyBackward0", "CloneBackward0", "AliasBackward0", "AddBackward0"):
            shapes = (each._input_metadata[i].shape for each, i in edges)
            pending += [edge for edge, shape in zip(edges, shapes) if len(shape) == x.ndim and shape[0] > 1]
        else:
            found.append(node)
    return found


def embedded_ids(node: Any) -> Tensor | None:
    """If the node is that of a dense embedding."""
    return node._saved_indices if node.name() == "EmbeddingBackward0" and not node._saved_sparse else None
