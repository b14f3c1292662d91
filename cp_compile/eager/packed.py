"""The eager ops that keep shared prefixes packed: copies, casts, scalings and sums, as wrappers and autograd make."""

from typing import Any

from torch import Tensor

from cp_compile.compat.autograd import is_gradient_watched
from cp_compile.passes.nodes import aten
from cp_compile.runtime.packed import GRADIENT_OF_ROWS, packing_of, wrapped

#: How many of each op's arguments must be packed. Any other is a scalar.
_OPERANDS = {aten.clone.default: 1, aten._to_copy.default: 1, aten.mul.Tensor: 1, aten.add.Tensor: 2}
#: What autograd itself does to a gradient on its way to an embedding. Any other op is a hook's.
_ON_SUMS: tuple[Any, ...] = (
    aten.embedding_dense_backward,
    aten.embedding_backward,
    aten.sum,
    aten.add,
    aten.mul,
    aten.isnan,
)
_ON_SUMS += (aten.clone, aten._to_copy)


def run_packed(op: Any, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the op needs the rows."""
    if op.overloadpacket not in _ON_SUMS and any(x.is_sum for x in map(packing_of, args) if x):
        raise RuntimeError(GRADIENT_OF_ROWS)
    count = _OPERANDS.get(op, 0)
    packing = packing_of(args[0]) if count else None
    if packing is None or args[0]._contents.gathered is not None:
        return NotImplemented
    first, operands, others = args[0], args[:count], args[count:]
    are_alike = all(
        packing_of(x) == packing and x.shape == first.shape and not is_gradient_watched(x) for x in operands
    )
    stays = (kwargs.get("device") or first.device) == first.device and (
        kwargs.get("dtype") or first.dtype
    ).is_floating_point
    if not (are_alike and stays) or any(isinstance(x, Tensor) and (x.ndim or not packing.is_sum) for x in others):
        return NotImplemented
    return wrapped(op(*(x._contents.inner for x in operands), *others, **kwargs), packing)
