"""Has Dynamo trace a stand-in in the place of another library's function, in the frames that we compile."""

import inspect
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from cp_compile.comm.state import process_state
from cp_compile.compat.substitution import is_traced_for_us, trace_in_place_of_apply

Function = Callable[..., Any]


class Substitutions:
    """Dynamo reaches the lists through a global, which lets it guard on whatever their functions refer to."""

    def __init__(self) -> None:
        #: Of each function or autograd function, its place in the lists.
        self.numbers: dict[Any, int] = {}
        self.stand_ins: list[Function] = []
        #: Each does what the original does, and Dynamo substitutes nothing for it.
        self.originals: list[Function] = []
        trace_in_place_of_apply(lambda kind: _tracing(self.numbers[kind]) if kind in self.numbers else None)


substitutions = process_state.part(Substitutions)


def substitute(original: Any, stand_in: Function) -> None:
    """`original` is a Python function or an autograd function. A stand-in that returns NotImplemented leaves it be."""
    if original in substitutions.numbers:
        substitutions.stand_ins[substitutions.numbers[original]] = stand_in
        return
    number = substitutions.numbers[original] = len(substitutions.stand_ins)
    substitutions.stand_ins.append(stand_in)
    substitutions.originals.append(_copy(original) if inspect.isfunction(original) else original.apply)
    if isinstance(original, type):
        return
    attempt = _tracing(number)

    @torch.compiler.substitute_in_graph(original, skip_signature_check=True)
    def traced(*args: Any, **kwargs: Any) -> Any:
        result = attempt(*args, **kwargs)
        return substitutions.originals[number](*args, **kwargs) if result is NotImplemented else result


def _tracing(number: int) -> Function:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        return substitutions.stand_ins[number](*args, **kwargs) if is_traced_for_us() else NotImplemented

    return attempt


def _copy(function: Any) -> Function:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy


def signature_of(original: Any) -> inspect.Signature:
    """Of a function, or of an autograd function's ``apply``."""
    if not isinstance(original, type):
        return inspect.signature(original)
    signature = inspect.signature(original.forward)  # type: ignore[attr-defined]
    takes_context = original.setup_context is torch.autograd.Function.setup_context  # type: ignore[attr-defined]
    return signature.replace(parameters=list(signature.parameters.values())[takes_context:])


def matching(
    original: Any, stand_in: Function, further: Collection[str] = (), ignored: Collection[str] = ()
) -> Function:
    """`stand_in` with the signature of `original`, whichever version of its library that is from.

    Its positional-only parameters take the first arguments. The others go by name, as do the `further` ones that its
    ``**kwargs`` take. It declines a call that sets any other parameter, unless that is `ignored`, as tuning is.
    """
    theirs = [x for x in signature_of(original).parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    ours = inspect.signature(stand_in).parameters
    names, defaults = [x.name for x in theirs], {x.name: x.default for x in theirs if x.default is not x.empty}
    first = names[: sum(x.kind is x.POSITIONAL_ONLY for x in ours.values())]
    by_name = [*(name for name, x in ours.items() if x.kind is x.POSITIONAL_OR_KEYWORD), *further]
    unknown = [name for name in names if name not in (*first, *by_name, *ignored)]

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args)), **kwargs}
        for name in unknown:
            if isinstance(given[name], torch.Tensor) or given[name] != defaults.get(name):
                return NotImplemented
        return stand_in(*[given[name] for name in first], **{name: given[name] for name in by_name if name in given})

    return call
