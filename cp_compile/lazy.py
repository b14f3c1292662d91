"""What the tensors that pass between graphs share: each becomes a plain one when anything else reads it."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
from torch import Tensor

from cp_compile import torch_internals as internals
from cp_compile.layout import Size, dim_order
from cp_compile.torch_internals import pytree

aten = torch.ops.aten


class LazyTensor(Tensor):
    """Aliases share `_contents`: a dataclass with the tensor `data`, which is the value itself once `is_whole`.

    Its `like` has the dtype, the device and the order in memory.
    """

    _contents: Any
    __torch_function__ = internals.no_torch_function

    @staticmethod
    def __new__(cls, contents: Any, shape: Any, strides: Any = None) -> Any:
        data = contents.like
        if strides is None:
            strides, step = [0] * data.ndim, 1
            for dim in reversed(dim_order(data)):
                strides[dim], step = step, step * shape[dim]
        self = internals.make_wrapper_subclass(cls, shape, strides, dtype=data.dtype, device=data.device)
        self._contents = contents
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def _stored(self) -> Tensor:
        return self._contents.data

    def _whole(self) -> Tensor:
        raise NotImplementedError

    def _write_back(self, whole: Tensor) -> None:
        """Take on a new value during a trace, which must leave its inputs' structure alone."""
        raise NotImplementedError

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of an op that does not need the whole tensor."""
        return None

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    def _become_whole(self) -> None:
        contents = self._contents
        contents.data, contents.is_whole = self._whole(), True

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyTensor):
            if op in (aten.detach.default, aten.alias.default) or (op is aten.view.default and _is_same_shape(*args)):
                return type(first)(first._contents, first.shape, first.stride())
            if (result := first._shortcut(op, args, kwargs)) is not None:
                return result
            if torch.Tag.inplace_view in op.tags:  # the new shape is this tensor's alone, not its aliases'
                first._become_whole()
                first._contents = copy.copy(first._contents)
                first._contents.data = op(first._stored.detach(), *args[1:], **kwargs)
                return internals.return_and_correct_aliasing(op, args, kwargs, first)
        if op.namespace == "c10d":  # collectives write to their operands, though their schemas do not say so
            pytree.tree_map_only(LazyTensor, LazyTensor._become_whole, args)
        wholes = {id(x): x._whole() for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, LazyTensor)}
        plain_args, plain_kwargs = pytree.tree_map_only(LazyTensor, lambda x: wholes[id(x)], (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for formal, given in itertools.zip_longest(internals.schema(op).arguments, args):
            for x in pytree.tree_leaves(kwargs.get(formal.name, given)):
                if formal.alias_info and isinstance(x, LazyTensor):
                    result = x._was_aliased(wholes[id(x)], formal.alias_info.is_write, result)
        return result

    def _was_aliased(self, whole: Tensor, is_write: bool, result: Any) -> Any:
        contents = self._contents
        if not internals.is_fake(whole):
            self._become_whole()
        elif is_write and not contents.is_whole:
            self._write_back(whole)
        return self if is_write and result is whole else result

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.dtype, self.requires_grad))

    # These read the storage, which the wrapper lacks.

    def _plain(self) -> Tensor:
        return self._whole().detach().requires_grad_(self.requires_grad)

    def _shared(self) -> Tensor:
        self._become_whole()
        return self._plain()

    def numpy(self, *, force: bool = False) -> Any:
        return self._shared().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self._shared().__dlpack__(**kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)


def _is_same_shape(x: Tensor, shape: list[Size]) -> bool:
    return not internals.is_fake(x) and list(x.shape) == list(shape)


def as_whole(x: LazyTensor) -> Tensor:
    """A plain view of all of `x`. Writing to it writes to `x`."""
    return x.expand(x.shape)
