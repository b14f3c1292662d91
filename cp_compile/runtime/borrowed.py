"""A weight's value at one moment, kept without a copy for as long as nothing is about to change it."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cp_compile.compat.data_parallel import is_freed_after_forward

_CHANGED = (
    "cp_compile: these logits are computed when they are first read, and the head's weight has been overwritten "
    "since the call. Read them before that, as with cp_compile.full(logits), or set chunk_logits=False."
)


class Borrowed:
    """It takes a copy ahead of any optimizer's step, and after the backward `node`, which other updates follow."""

    def __init__(self, weight: Tensor, node: Any) -> None:
        self._tensor, self._is_copy = weight.detach(), False
        self._sample = _sample(self._tensor).clone()  # shows an update that came some other way
        has_own_memory = isinstance(weight, nn.Parameter) and weight.untyped_storage().nbytes() == weight.nbytes
        if node is None or not has_own_memory or is_freed_after_forward(weight):
            self._copy()
            return
        copy = weakref.WeakMethod(self._copy)

        def hook(*_: Any) -> None:
            if method := copy():
                method()

        node.register_hook(hook)
        weakref.finalize(self, register_optimizer_step_pre_hook(hook).remove)

    def _is_allocated(self) -> bool:
        return self._tensor.untyped_storage().nbytes() > 0

    def _copy(self) -> None:
        if self._is_allocated() and not self._is_copy:
            self._tensor, self._is_copy = self._tensor.clone(), True

    def read(self) -> Tensor:
        if not (self._is_allocated() and _sample(self._tensor).allclose(self._sample, 0, 0, equal_nan=True)):
            raise RuntimeError(_CHANGED)
        return self._tensor


def _sample(weight: Tensor) -> Tensor:
    """One number from each row."""
    return weight if weight.ndim == 1 else weight[:, 0]
