"""What runs around a compiled graph at every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile import sharded
from cp_compile import torch_internals as internals
from cp_compile.agreement import Agreement
from cp_compile.collectives import Group
from cp_compile.passes.boundaries import Edge


class Input(NamedTuple):
    name: str
    is_state: bool = False  # a parameter or a buffer
    is_sharded: bool = False
    stays_sharded: bool = False
    passes_length: bool = False


@dataclass(eq=False)
class CompiledGraph:
    """Checks that the ranks agree, unwraps sharded inputs, runs the graph and wraps sharded outputs."""

    compiled: Callable[..., Any]
    signature: Sequence[Input]
    edges: Mapping[int, Edge]
    group: Group
    device: torch.device
    program: int
    gather_timeout: float
    #: For each parameter: the calls it has been in, and its version at the last.
    _history: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        plain = [_unwrapped(x, formal) if formal.is_sharded else x for x, formal in zip(args, self.signature)]
        plain += [x._contents.edge.length(x) for x, formal in zip(args, self.signature) if formal.passes_length]
        if self.group.size == 1:
            return self.compiled(*plain)
        # DDP's graph splitting makes a first call on fake tensors, to learn the inputs of the next piece.
        agreement = None if internals.is_faking() else self._agree(args)
        outputs = list(self.compiled(*plain))
        if agreement:
            agreement.finish()
            self._check_upstream(outputs)
        count = len(outputs) - len(self.edges)
        for (number, edge), length in zip(self.edges.items(), outputs[count:]):
            place = edge, length.shape[0], self.group, f"{agreement and agreement.number}.{number}"
            outputs[number] = sharded.from_local(outputs[number], *place, self.gather_timeout)
        return outputs[:count]

    def _agree(self, args: Sequence[Any]) -> Agreement:
        """Inputs are compared at every call. Parameters are at their calls 1, 2, 4, 8 and so on, and
        whenever the ranks have written to them a different number of times."""
        facts: dict[tuple[str, str], Any] = {("step", ""): "a compiled call", ("program", "hash"): self.program}
        unchanged: dict[tuple[str, str], Any] = {}
        writes = 0
        for x, formal in zip(args, self.signature):
            if formal.is_state and isinstance(x, Tensor):
                calls, version = self._history.get(x, (0, internals.version(x)))
                self._history[x] = calls + 1, internals.version(x)
                writes += internals.version(x) - version
                (unchanged if calls & (calls + 1) else facts)["parameter", formal.name] = _comparable(x)
            else:
                facts["input", formal.name] = _comparable(x)
        return Agreement(self.group, self.device, facts, unchanged, hint=writes)

    def _check_upstream(self, outputs: Sequence[Any]) -> None:
        """Have the graph's backward compare the gradients of the outputs that are whole."""
        nodes = {number: x.grad_fn for number, x in enumerate(outputs) if isinstance(x, Tensor) and x.grad_fn}
        node = next((node for node in nodes.values() if node.name() == "CompiledFunctionBackward"), None)
        shards, group = {outputs[number].output_nr for number in self.edges if number in nodes}, self.group

        def check(grads: Sequence[Tensor | None]) -> None:
            whole = [_comparable(x) for number, x in enumerate(grads) if x is not None and number not in shards]
            if whole:
                sharded.check_gradients(group, whole)

        if node:
            node.register_prehook(check)


def _unwrapped(x: sharded.ShardedTensor, formal: Input) -> Tensor:
    return x.local if formal.stays_sharded else sharded.as_whole(x)


def _comparable(x: Any) -> Any:
    """What all ranks of the group must have in common."""
    if isinstance(x, sharded.ShardedTensor):
        return tuple(x.shape), x.dtype
    if isinstance(x, Tensor) and internals.is_foreign_subclass(x):
        return _comparable(getattr(x, x.__tensor_flatten__()[0][0]))  # type: ignore[attr-defined]
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else tuple(x.shape)
    return x if isinstance(x, int | float) else None
