"""The eager ops that keep shared prefixes packed: copies, casts and sums, as wrappers and autograd make them."""

from typing import Any

from torch import Tensor

from cp_compile.compat.tensors import pytree
from cp_compile.passes.nodes import aten
from cp_compile.runtime.packed import packing_of, wrapped

_OPERANDS = {aten.clone.default: 1, aten._to_copy.default: 1, aten.add.Tensor: 2}


def run_packed(op: Any, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the op needs the rows."""
    operands = args[: _OPERANDS.get(op, 0)]
    packing = packing_of(operands[0]) if operands else None
    if packing is None or operands[0]._contents.gathered is not None:
        return NotImplemented
    if any(packing_of(x) != packing or x.shape != operands[0].shape for x in operands[1:]):
        return NotImplemented
    if (
        kwargs.get("device") not in (None, operands[0].device)
        or not (kwargs.get("dtype") or operands[0].dtype).is_floating_point
    ):
        return NotImplemented
    return wrapped(op(*pytree.tree_map_only(Tensor, lambda x: x._contents.inner, args), **kwargs), packing)
