"""PyTorch's cuDNN and flash attention ops, and when each is worth using. They take no mask but the causal one."""

import collections
import functools
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cp_compile.kernels import aten
from cp_compile.kernels.aten import Op
from cp_compile.kernels.interface import TILE, Kernel, Kind, Tiles
from cp_compile.kernels.rectangles import Rectangle, cover

cuda_flash = torch.ops.aten._scaled_dot_product_flash_attention.default
cuda_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

#: Beyond this many calls and merges, one Triton launch is faster.
MOST_RECTANGLES = 4
#: The shortest side of a rectangle for which cuDNN is faster than Triton.
LEAST_SIDE = 512


class Builds:
    """cuDNN builds a kernel for each new shape, which takes as long as hundreds of calls.

    A job's first shapes are built at once. If more keep coming, each must first do enough work elsewhere to repay that.
    """

    FREE = 32
    #: Query-key pairs times their width, at which the time that cuDNN would have saved is about that of a build.
    PRICE = 2**45
    _REMEMBERED = 4096

    def __init__(self) -> None:
        self._built: set[Hashable] = set()
        self._work: collections.Counter[Hashable] = collections.Counter()

    def allow(self, shapes: set[Any], work: float) -> bool:
        new = frozenset(shapes - self._built)
        if new and len(self._built) + len(new) > self.FREE:
            if len(self._work) > self._REMEMBERED:
                self._work.clear()
            self._work[new] += int(work)
            if self._work[new] < self.PRICE * len(new) or torch.cuda.is_current_stream_capturing():
                return False
        self._built |= new
        return True


builds = Builds()


def supports(q: Tensor) -> bool:
    """Widths over 192 have no backward on some cards."""
    width = q.shape[-1]
    return q.is_cuda and q.element_size() == 2 and width % 8 == 0 and width <= 192 and _generation(q.device) >= 8


def choose(
    backends: Sequence[str], insists: bool, q: Tensor, k: Tensor, tiles: Tiles, is_backward: bool
) -> Kernel | None:
    """Whichever of the two comes first in SDPA's `backends`. None where Triton is faster, unless one `insists`."""
    width = q.shape[-1]
    if not supports(q):
        return None
    parts = cover(tiles, aten.LIMITS)
    if (len(parts) > MOST_RECTANGLES and not insists) or any(part.kind == Kind.PARTIAL for part in parts):
        return None
    fused = [name for name in backends if name in _KERNELS]
    if fused[:1] == ["CUDNN_ATTENTION"]:
        shapes = {(*_sides(part), part.kind, q.shape[:2], k.shape[1], width, q.dtype, is_backward) for part in parts}
        fits = width <= 128 and all(_suits_cudnn(part, is_backward) for part in parts)
        if fits and (len(backends) == 1 or builds.allow(shapes, tiles.work(q) * TILE**2 * width)):
            return _KERNELS[fused[0]]
        fused = fused[1:] if insists else []
    return _KERNELS[fused[0]] if fused else None


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _sides(part: Rectangle) -> tuple[int, int]:
    return part.rows.stop - part.rows.start, part.columns.stop - part.columns.start


def _suits_cudnn(part: Rectangle, is_backward: bool) -> bool:
    """On Hopper its backward leaves 64 keys past the end unmasked. A row whose lse is under -88.7 then gets NaN."""
    rows, columns = _sides(part)
    overflows = is_backward and part.kind != Kind.CAUSAL and columns % 128 == 64
    return min(rows, columns) >= LEAST_SIDE and not overflows and not torch.are_deterministic_algorithms_enabled()


def _aligned(x: Tensor) -> Tensor:
    """Both ops read 16 bytes at a time, and cuDNN takes no broadcast."""
    batch, head, row, _ = x.stride()
    is_aligned = (batch | head | row | x.storage_offset()) % 8 == 0 and batch and head and row
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    strides = zip(x.shape, x.stride(), model.stride())
    is_alike = all(size == 1 or a == b for size, a, b in strides) and x.storage_offset() % 8 == 0
    return x if is_alike else torch.empty_like(model).copy_(x)


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, _: None, scale: float) -> Any:
    out, lse = cudnn_attention(*map(_aligned, (q, k, v)), None, True, 0.0, causal, scale=scale)[:2]
    return out, lse.view(q.shape[:3])


def _cudnn_backward(*args: Any) -> Any:
    grad_out, *inputs, out, lse, causal, _, scale = args
    q, k, v = map(_aligned, inputs)
    # Torch finds a built kernel by the strides of q, k and v alone, so the others must be as its forward makes them.
    model = torch.empty_like(q)
    grad_out, out = (_laid_out_like(x, model) for x in (grad_out, out))
    del model
    state = q.new_empty((), dtype=torch.int64)  # read only under dropout
    lse = lse.unsqueeze(3).clone(memory_format=torch.contiguous_format) if lse.storage_offset() else lse.unsqueeze(3)
    rest = state, state, None, None, None, q.shape[2], k.shape[2], 0.0, causal
    return cudnn_attention_backward(grad_out, q, k, v, out, lse.contiguous(), *rest, scale=scale)


def flash_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, _: None, scale: float) -> Any:
    return cuda_flash(*map(_aligned, (q, k, v)), 0.0, causal, scale=scale)[:2]


def _flash_backward(*args: Any) -> Any:
    *tensors, lse, causal, _, scale = args
    _, q, k, *_ = tensors
    state = q.new_empty(2, dtype=torch.uint64)
    rest = None, None, q.shape[2], k.shape[2], 0.0, causal, state, state[0]
    return cuda_flash_backward(*map(_aligned, tensors), lse.contiguous(), *rest, scale=scale)


def _kernel(op: Op) -> Any:
    return SimpleNamespace(
        forward=functools.partial(aten.forward, op=op), backward=functools.partial(aten.backward, op=op)
    )


_KERNELS: dict[str, Kernel] = {
    "CUDNN_ATTENTION": _kernel(Op(_cudnn_forward, _cudnn_backward)),
    "FLASH_ATTENTION": _kernel(Op(flash_forward, _flash_backward)),
}
