"""The eager ops that keep shared prefixes packed: copies, casts and sums, as wrappers and autograd make them."""

from typing import Any

from torch import Tensor

from cp_compile.compat.autograd import is_gradient_watched
from cp_compile.passes.nodes import aten
from cp_compile.runtime.packed import GRADIENT_OF_ROWS, Packing, packing_of, summed, wrapped
from cp_compile.runtime.sharded import Origin

#: How many of each op's arguments must be packed. Any other is a scalar.
_OPERANDS = {aten.clone.default: 1, aten._to_copy.default: 1, aten.mul.Tensor: 1, aten.add.Tensor: 2}
#: What autograd does with a gradient that ends at an embedding, under anomaly detection too, and what `full` does.
_READERS = (aten.embedding_dense_backward, aten.embedding_backward, aten.isnan, aten.clone)


def run_packed(op: Any, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the op needs the rows. A summed gradient has none to show, so then it raises."""
    result = _on_nodes(op, args, kwargs)
    sums = [(x, packing) for x in args if (packing := packing_of(x)) and packing.is_sum]
    if result is not NotImplemented or not sums:
        return result
    x, packing = sums[0]
    if op is aten.add.Tensor and all(isinstance(term, Tensor) and term.shape == x.shape for term in args):
        terms = (summed(term, packing, Origin.of(x), x._contents.timeout) for term in args)
        return wrapped(op(*terms, **kwargs), packing)
    if op.overloadpacket in _READERS or _adds_rows(op, args, packing):
        return NotImplemented
    raise RuntimeError(GRADIENT_OF_ROWS)


def _adds_rows(op: Any, args: Any, packing: Packing) -> bool:
    return op is aten.sum.default or (op is aten.sum.dim_IntList and packing.dims.batch in (args[1] or ()))


def _on_nodes(op: Any, args: Any, kwargs: Any) -> Any:
    count = _OPERANDS.get(op, 0)
    packing = packing_of(args[0]) if count else None
    if packing is None or args[0]._contents.gathered is not None:
        return NotImplemented
    first, operands, others = args[0], args[:count], args[count:]
    are_alike = all(packing_of(x) == packing and x.shape == first.shape for x in operands)
    device, dtype = kwargs.get("device") or first.device, kwargs.get("dtype") or first.dtype
    if not (are_alike and device == first.device and dtype.is_floating_point):
        return NotImplemented
    if any(map(is_gradient_watched, operands)):
        return NotImplemented
    if any(isinstance(x, Tensor) and (x.ndim or not packing.is_sum) for x in others):
        return NotImplemented
    return wrapped(op(*(x._contents.inner for x in operands), *others, **kwargs), packing)
