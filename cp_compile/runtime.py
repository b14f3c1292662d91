"""What runs around a compiled graph at every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cp_compile import averaging, lazy, lazy_mask, logits, sharded
from cp_compile import torch_internals as internals
from cp_compile.agreement import Agreement, fingerprint, verify
from cp_compile.collectives import Group
from cp_compile.options import Settings
from cp_compile.passes.boundaries import Edge
from cp_compile.passes.crossing_masks import Formula


class Input(NamedTuple):
    name: str
    is_state: bool = False  # a parameter or a buffer
    is_lazy: bool = False
    stays_sharded: bool = False
    passes_length: bool = False
    stays_formula: bool = False


@dataclass(eq=False)
class CompiledGraph:
    """Checks that the ranks agree, unwraps sharded inputs, runs the graph and wraps sharded outputs."""

    compiled: Callable[..., Any]
    signature: Sequence[Input]
    #: The inputs of whose gradients the graph gives each rank P times its share.
    averaged: Sequence[int]
    edges: Mapping[int, Edge]
    formulas: Mapping[int, Formula]
    heads: Mapping[int, logits.Head]
    group: Group
    device: torch.device
    program: int
    settings: Settings
    #: Whether CUDA graphs run its collectives, with no Python ahead of them.
    replays: bool
    #: For each parameter: the calls it has been in, and its version at the last.
    _history: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        plain = [_unwrapped(x, formal) if formal.is_lazy else x for x, formal in zip(args, self.signature)]
        plain += [extra for x, formal in zip(args, self.signature) if formal.is_lazy for extra in _extras(x, formal)]
        # DDP's graph splitting makes a first call on fake tensors, to learn the inputs of the next piece.
        is_alone = self.group.size == 1 or internals.is_faking()
        outputs, call = (list(self.compiled(*plain)), 0) if is_alone else self._run(args, plain)
        count, returned = len(outputs) - len(self.edges), list(outputs)
        for (number, edge), length in zip(self.edges.items(), outputs[count:]):
            place = edge, length.shape[0], self.group, f"{call}.{number}"
            outputs[number] = sharded.from_local(outputs[number], *place, self.settings.gather_timeout)
        for number, head in self.heads.items():
            outputs[number] = logits.postponed(head, outputs[number], returned[number], [args[i] for i in head.weights])
        for number, (text, operands) in self.formulas.items():
            outputs[number] = lazy_mask.from_outputs(outputs[number], text, [outputs[i] for i in operands])
            count -= len(operands)
        return outputs[:count]

    def _run(self, args: Sequence[Any], plain: list[Any]) -> tuple[list[Any], int]:
        """The outputs, and the call's number."""
        watch = self.group.watch
        watch.timeout = self.settings.timeout
        numbers = self.averaged if torch.is_grad_enabled() else ()
        parameters = [plain[number] for number in numbers]
        agreement = self._agree(args, has_hooks=any(map(internals.has_hooks, parameters)))
        if parameters:
            for number, x in zip(numbers, averaging.averaged(parameters, self.group, agreement.has_hooks)):
                plain[number] = x
        if self.replays:
            self.group.state.settle()
        with watch.forward_pass():
            outputs = list(self.compiled(*plain))
        # Shards go on to another graph or to a gather, either of which verifies before anything whole is seen.
        agreement.finish(is_urgent=len(outputs) > 2 * len(self.edges))
        for number, x in enumerate(outputs):
            if type(x) is Tensor and number not in self.edges:
                self.group.state.ledger.vouch(x, fingerprint((agreement.number, number)))
        self._watch_backward(outputs, agreement.number)
        return outputs, agreement.number

    def _agree(self, args: Sequence[Any], has_hooks: bool) -> Agreement:
        """Inputs are compared at every step. Parameters are at their calls 1, 2, 4, 8 and so on, and
        whenever the ranks have written to them a different number of times."""
        facts: dict[tuple[str, str], Any] = {("step", ""): "a compiled call", ("program", "hash"): self.program}
        unchanged: dict[tuple[str, str], Any] = {}
        writes, state = 0, []
        for x, formal in zip(args, self.signature):
            if formal.is_state and isinstance(x, Tensor):
                calls, version = self._history.get(x, (0, internals.version(x)))
                self._history[x] = calls + 1, internals.version(x)
                writes += internals.version(x) - version
                state.append(id(x))
                is_due = (calls + 1).bit_count() == 1
                (facts if is_due else unchanged)["parameter", formal.name] = _comparable(x)
            elif formal.stays_formula:
                facts |= {("input", f"{formal.name}, part {i},"): part for i, part in enumerate(_extras(x, formal))}
            else:
                facts["input", formal.name] = _comparable(x)
        takes_shards = any(formal.stays_sharded for formal in self.signature)
        begins_step = self.group.state.ledger.begin_call((self.program, *state[:1]), takes_shards)
        is_urgent = begins_step or len(unchanged) < len(state)  # FSDP2 frees parameters after the call
        return Agreement(self.group, facts, self.device, unchanged, writes, has_hooks, is_urgent)

    def _watch_backward(self, outputs: Sequence[Any], call: int) -> None:
        """Have the graph's backward compare the gradients of the outputs that are whole, and say when it is done."""
        nodes = {number: x.grad_fn for number, x in enumerate(outputs) if isinstance(x, Tensor) and x.grad_fn}
        node = next((node for node in nodes.values() if node.name() == "CompiledFunctionBackward"), None)
        shards, group = {outputs[number].output_nr for number in self.edges if number in nodes}, self.group

        def check(grads: Sequence[Tensor | None]) -> None:
            whole = [_comparable(x) for number, x in enumerate(grads) if x is not None and number not in shards]
            sharded.check_gradients(group, str(call), whole)
            if self.replays:
                group.state.settle()
            group.watch.backward_task = internals.backward_task()

        def done(*_: Any) -> None:
            group.watch.backward_task = None
            verify(group)

        if node:
            node.register_prehook(check)
            node.register_hook(done)


def _unwrapped(x: Any, formal: Input) -> Tensor:
    if formal.stays_formula:  # only its shape is read
        return x._stored.new_empty(()).expand(x.shape)
    return x.local if formal.stays_sharded else lazy.as_whole(x)


def _extras(x: Any, formal: Input) -> Sequence[Any]:
    """The further inputs that the graph was given for `x`."""
    if formal.stays_formula:
        return x._contents.operands
    return [x._contents.edge.length(x)] if formal.passes_length else []


def _comparable(x: Any) -> Any:
    """What all ranks of the group must have in common."""
    if isinstance(x, sharded.ShardedTensor):
        return tuple(x.shape), x.dtype
    if isinstance(x, lazy.LazyTensor):
        return x._whole()
    if isinstance(x, Tensor) and internals.is_foreign_subclass(x):
        return _comparable(internals.local_part(x))
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else tuple(x.shape)
    return x if isinstance(x, int | float) else None
