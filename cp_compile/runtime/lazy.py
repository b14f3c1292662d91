"""What the tensors that pass between graphs share: each becomes a plain one when anything else reads it."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cp_compile.comm.checksum import checksums
from cp_compile.compat.tensors import (
    forbid_raw_access,
    is_fake,
    make_wrapper_subclass,
    no_torch_function,
    pytree,
    real_tensors,
    return_and_correct_aliasing,
    schema_of,
)
from cp_compile.ir.sizes import Size, dim_order

aten = torch.ops.aten
_NO_MEMORY = "cp_compile: this tensor has no memory of its own to read. Pass cp_compile.full(tensor) in its place."
#: Dynamo would compile the methods that eager code reaches after a graph break.
untraced = torch.compiler.disable


class LazyTensor(Tensor):
    """Aliases share `_contents`: a dataclass with the tensor `data`, which is the value itself once `is_materialized`.

    Its `like` has the dtype, the device and the order in memory. Its `lent` is the checksum that the full tensor had
    when a view of it was first handed out.
    """

    _contents: Any
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, contents: Any, shape: Any, strides: Any = None, offset: Any = 0) -> Any:
        data = contents.like
        if strides is None:
            strides, step = [0] * data.ndim, 1
            for dim in reversed(dim_order(data)):
                strides[dim], step = step, step * shape[dim]
        self = make_wrapper_subclass(cls, shape, strides, offset, dtype=data.dtype, device=data.device)
        self._contents = contents
        forbid_raw_access(self, _NO_MEMORY)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @property
    @untraced
    def _stored(self) -> Tensor:
        self._notice_writes()
        return self._contents.data

    def _full(self) -> Tensor:
        raise NotImplementedError

    def _write_back(self, full_tensor: Tensor) -> None:
        """Take on a new value during a trace, which must leave its inputs' structure alone."""
        raise NotImplementedError

    @staticmethod
    def _run_sharded(op: Any, args: Any, kwargs: Any) -> Any:
        """The result of an op that does not need the full tensor. `cp_compile.eager` gives ShardedTensor its own."""
        return NotImplemented

    def _root(self) -> LazyTensor:
        """The tensor that owns the storage."""
        return self

    def _alias(self) -> Any:
        with self._own_mode():
            return type(self)(self._contents, self.shape, self.stride(), self.storage_offset())

    def _become(self, full_tensor: Tensor) -> None:
        """Take on a value that its aliases do not share."""
        self._contents = copy.copy(self._contents)
        self._contents.data, self._contents.is_materialized = full_tensor, True

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    def _materialize(self) -> None:
        root = self._root()
        root._contents.data, root._contents.is_materialized = root._full(), True

    def _lend(self) -> Tensor:
        """The full tensor, for a view. Only a write makes it the value, since one rank alone may read."""
        root = self._root()
        if root._contents.lent is None and not root._contents.is_materialized:
            root._contents.lent = _checksum(root._full())
        return self._full()

    def _notice_writes(self) -> None:
        root = self._root()
        contents = root._contents
        if contents.lent is not None and not contents.is_materialized and _checksum(root._full()) != contents.lent:
            self._materialize()

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyTensor):
            if op in (aten.detach.default, aten.alias.default) or (op is aten.view.default and _is_same_shape(*args)):
                return first._alias()
            if torch.Tag.inplace_view in op.tags:  # the new shape is this tensor's alone, not its aliases'
                first._materialize()
                first._become(op(first._stored.detach(), *args[1:], **kwargs))
                return return_and_correct_aliasing(op, args, kwargs, first)
        result = cls._run_sharded(op, args, kwargs)
        return cls._run_in_full(op, args, kwargs) if result is NotImplemented else result

    @staticmethod
    def _run_in_full(op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "c10d":  # collectives write to their operands, though their schemas do not say so
            pytree.tree_map_only(LazyTensor, LazyTensor._materialize, args)
        aliased = [
            (x, formal.alias_info.is_write)
            for formal, given in itertools.zip_longest(schema_of(op).arguments, args)
            for x in pytree.tree_leaves(kwargs.get(formal.name, given))
            if formal.alias_info and isinstance(x, LazyTensor)
        ]
        for x, _ in aliased:
            if x._root() is not x:  # then `x` in full is a view of its root in full
                x._root()._full_in_own_mode()
        lazy = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, LazyTensor))
        full_tensors = {id(x): x._full_in_own_mode() for x in lazy}
        plain_args, plain_kwargs = pytree.tree_map_only(LazyTensor, lambda x: full_tensors[id(x)], (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for x, is_write in aliased:
            result = x._was_aliased(full_tensors[id(x)], is_write, result)
        return result

    def _own_mode(self) -> Any:
        """A view of an ordinary tensor must be one too, also under inference mode."""
        is_foreign = torch.is_inference_mode_enabled() and not self.is_inference()
        return _outside_inference_mode() if is_foreign else contextlib.nullcontext()

    def _full_in_own_mode(self) -> Tensor:
        with self._own_mode():
            return self._full()

    def _was_aliased(self, full_tensor: Tensor, is_write: bool, result: Any) -> Any:
        contents = self._contents
        if not is_fake(full_tensor):
            self._materialize() if is_write else self._lend()
        elif is_write and not contents.is_materialized:
            self._write_back(full_tensor)
        return self if is_write and result is full_tensor else result

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.dtype, self.requires_grad))

    # These read the storage, which the wrapper lacks.

    def _plain(self) -> Tensor:
        return self._full().detach().requires_grad_(self.requires_grad)

    @untraced
    def numpy(self, *, force: bool = False) -> Any:
        self._lend()
        return self._plain().numpy(force=force)

    @untraced
    def data_ptr(self) -> int:
        return 0 if is_fake(self) else self._lend().data_ptr()

    @untraced
    def tolist(self) -> Any:
        return self._plain().tolist()

    @untraced
    def __dlpack__(self, **kwargs: Any) -> Any:
        self._lend()
        return self._plain().__dlpack__(**kwargs)

    @untraced
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    @untraced
    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    @untraced
    def __setattr__(self, name: str, value: Any) -> None:
        """Torch would give the wrapper the memory of a new ``data``, which nothing here reads."""
        if name != "data":
            return super().__setattr__(name, value)
        full_tensor = value._lend() if isinstance(value, LazyTensor) else value.detach()
        Tensor.data.__set__(self, full_tensor)  # type: ignore[attr-defined]
        self._become(full_tensor)


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def _checksum(full_tensor: Tensor) -> int:
    with real_tensors():
        return int(checksums([full_tensor]))


def _is_same_shape(x: Tensor, shape: list[Size]) -> bool:
    return not is_fake(x) and list(x.shape) == list(shape)


def full_view(x: LazyTensor) -> Tensor:
    """A plain view of all of `x`. Writing to it writes to `x`."""
    if not is_fake(x):
        x._root()._full_in_own_mode()
    return x.expand(x.shape)
