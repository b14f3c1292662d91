"""Turns a call of a described function into an `opaque` op. One real call on small tensors gives its results' types."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from cp_compile.comm.state import process_state
from cp_compile.compat.autograd import recording_within_an_op
from cp_compile.compat.dynamo import without_saved_tensor_hooks
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import pytree, real_tensors
from cp_compile.ir.sizes import dim_order, same
from cp_compile.ops.opaque import OpaqueCall, OpaqueCalls, TensorType, opaque
from cp_compile.passes.sharding.factors import labels_of
from cp_compile.passes.sharding.rule import RuleError

#: The size of each labelled dimension in the real call.
_SMALL = 8


class Description(NamedTuple):
    name: str
    function: Callable[..., Any]
    signature: inspect.Signature
    equation: str
    halo: Any

    def refuse(self, reason: str) -> NoReturn:
        raise RuleError(f"cp_compile: the rule {self.equation!r} cannot be used for {self.name}: {reason}")

    def terms(self, side: int) -> list[str]:
        return [term.strip() for term in self.equation.split("->")[side].split(",")]


def call_as_op(described: Description, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    bound = described.signature.bind(*args, **kwargs)
    tensors, constants, structure = _take_apart(dict(bound.arguments))
    operands = [_type_of(x, term, described) for x, term in zip(tensors, _operand_terms(described, bound))]
    _check_sizes(described, tensors, operands)
    halo = dict(described.halo(*args, **kwargs) if callable(described.halo) else described.halo)
    device = tensors[0].device
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None

    def run(tensors: Sequence[Tensor]) -> Any:
        given = inspect.BoundArguments(described.signature, _put_together(tensors, constants, structure))
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            return described.function(*given.args, **given.kwargs)

    key = repr((described.name, described.equation, halo, operands, constants, str(structure), autocast))
    key, calls = re.sub(r"\s+", " ", key), process_state.part(OpaqueCalls)
    if key not in calls:
        with real_tensors(), without_saved_tensor_hooks(), recording_within_an_op():
            calls[key] = _probe(described, run, tensors, operands, halo)
    return calls[key].returning(opaque(tensors, key))


def _take_apart(tree: Any) -> tuple[list[Tensor], list[Any], Any]:
    """The tensors, and what it takes to put others in their place. Symbolic numbers become constants."""
    leaves, structure = pytree.tree_flatten(tree)
    kinds: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    constants = [Tensor if isinstance(x, Tensor) else kinds[type(x)](x) if type(x) in kinds else x for x in leaves]
    return [x for x in leaves if isinstance(x, Tensor)], constants, structure


def _put_together(tensors: Sequence[Tensor], constants: list[Any], structure: Any) -> Any:
    remaining = iter(tensors)
    return pytree.tree_unflatten([next(remaining) if x is Tensor else x for x in constants], structure)


def _operand_terms(described: Description, bound: inspect.BoundArguments) -> list[str]:
    """One for each tensor. Terms go by position, or all by name, as in ``bias: _``."""
    names = [name for name, x in bound.arguments.items() for _ in _take_apart(x)[0]]
    terms = described.terms(0)
    if all(":" in term for term in terms):
        by_name = dict(re.split(r"\s*:", term, maxsplit=1) for term in terms)
        terms = [by_name[name] for name in names if name in by_name]
    if len(terms) != len(names) or not names:
        described.refuse(f"it needs a term for each tensor, and those are in the arguments {names}.")
    return terms


def _type_of(x: Tensor, term: str, described: Description) -> TensorType:
    labels = labels_of(term.split(), x.ndim)
    if len(labels) != x.ndim:
        described.refuse(f"the term {term.strip()!r} does not fit a tensor of shape {tuple(map(hint, x.shape))}.")
    sizes = [int(size) if label is None else None for label, size in zip(labels, x.shape)]
    order = sorted(dim_order(x), key=lambda dim: hint(x.stride(dim)) > 0)  # a broadcast goes outermost
    return TensorType(labels, sizes, x.dtype, order)


def _check_sizes(described: Description, tensors: Sequence[Tensor], kinds: Sequence[TensorType]) -> None:
    sizes: dict[Any, Any] = {}
    for x, kind in zip(tensors, kinds):
        for label, size in zip(kind.labels, x.shape):
            if label is not None and not same(size, 1) and sizes.setdefault(label, size) != size:
                described.refuse(f"dimensions with one name have the sizes {hint(sizes[label])} and {hint(size)}.")


def _probe(
    described: Description,
    run: Callable[[Sequence[Tensor]], Any],
    fakes: Sequence[Tensor],
    operands: Sequence[TensorType],
    halo: dict[str, tuple[int, int]],
) -> OpaqueCall:
    tensors = [_example(fake, kind) for fake, kind in zip(fakes, operands)]
    copies, generators = [x.clone() for x in tensors], _random_state(tensors[0].device)
    returned = run(tensors)
    results, constants, structure = _take_apart(returned)
    if not isinstance(returned, Tensor | tuple | list):
        described.refuse(f"it returns {type(returned)}. Register a function that returns a tensor, or a tuple of them.")
    if not all(map(torch.equal, tensors, copies)):
        described.refuse("it writes to an argument. Register a function that gives it a clone.")
    if not all(map(torch.equal, generators, _random_state(tensors[0].device))):
        described.refuse("it draws random numbers. Draw them outside, and pass them as an argument.")
    if any(x.requires_grad for x in results):
        described.refuse("it uses a tensor that needs a gradient and is not an argument. Pass that as an argument.")
    if len(results) > len(described.terms(1)):
        described.refuse(f"it needs a term for each of the {len(results)} tensors that are returned.")
    kinds = [_type_of(x, term, described) for x, term in zip(results, described.terms(1))]
    _check_sizes(described, [*tensors, *results], [*operands, *kinds])
    named = {label for kind in operands for label in kind.labels}
    if any(label not in {*named, None} for kind in kinds for label in kind.labels):
        described.refuse("a result has a name that no argument has. Write _ for it.")
    for label, widths in halo.items():
        is_pair = isinstance(widths, tuple | list) and [type(x) is int and x >= 0 for x in widths] == [True, True]
        if not is_pair or any(label not in kind.labels for kind in kinds):
            described.refuse(f"a halo is as in {{'s': (3, 0)}}, for a name that all results have, not {halo}.")
    return OpaqueCall(
        run=lambda tensors: _take_apart(run(tensors))[0],
        returning=lambda tensors: _put_together(tensors, constants, structure),
        operands=operands,
        results=kinds,
        halo=halo,
    )


def _example(fake: Tensor, kind: TensorType) -> Tensor:
    """Integers are zero, which is a safe index."""
    shape = [n if n is not None else 1 if same(size, 1) else _SMALL for n, size in zip(kind.sizes, fake.shape)]
    x = torch.empty_permuted(shape, kind.order, dtype=kind.dtype, device="cpu" if fake.is_meta else fake.device)
    return x.copy_(torch.rand(shape, generator=torch.Generator(), device="cpu")) if x.is_floating_point() else x.zero_()


def _random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()])]
