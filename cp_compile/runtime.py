"""What runs around a compiled graph at every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cp_compile import averaging, lazy, lazy_mask, logits, sharded
from cp_compile import torch_internals as internals
from cp_compile.agreement import Agreement, fingerprint, verify
from cp_compile.collectives import Group
from cp_compile.group_state import History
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
    returns_only_shards: bool
    formulas: Mapping[int, Formula]
    heads: Mapping[int, logits.Head]
    group: Group
    device: torch.device
    program: int
    settings: Settings
    #: Whether CUDA graphs run its collectives, with no Python ahead of them.
    replays: bool

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        if internals.in_pipeline_trial():
            args = tuple(map(_initialised, args, self.signature))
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
        first_node = internals.next_node()
        with watch.forward_pass():
            outputs = list(self.compiled(*plain))
        agreement.finish()
        if not self.edges:
            self.group.state.ledger.end_chain()
        for number, x in enumerate(outputs):
            if type(x) is Tensor and number not in self.edges:
                self.group.state.ledger.vouch(x, fingerprint((agreement.number, number)))
        if node := internals.compiled_backward([*outputs, *plain], first_node):
            self._watch_backward(node, outputs, agreement.number)
        return outputs, agreement.number

    def _agree(self, args: Sequence[Any], has_hooks: bool) -> Agreement:
        """Inputs, and buffers that have been written to, are compared at every step. Parameters are at their calls 1,
        2, 4, 8 and so on, and whenever the ranks have written to them a different number of times."""
        facts: dict[tuple[str, str], Any] = {("step", ""): "a compiled call", ("program", "hash"): self.program}
        unchanged: dict[tuple[str, str], Any] = {}
        state, writes, first_checks = self.group.state, 0, []
        for x, formal in zip(args, self.signature):
            if formal.is_state and isinstance(x, Tensor):
                version = internals.version(x)
                history = state.histories.get(x) or state.histories.setdefault(x, History(state.checks, version))
                written, history.version, history.calls = version - history.version, version, history.calls + 1
                is_due = history.calls.bit_count() == 1 or (written and not isinstance(x, nn.Parameter))
                (facts if is_due else unchanged)["parameter", formal.name] = _comparable(x)
                writes += written
                first_checks.append(history.first_check)
            elif formal.stays_formula:
                facts |= {("input", f"{formal.name}, part {i},"): part for i, part in enumerate(_extras(x, formal))}
            else:
                facts["input", formal.name] = _comparable(x)
        facts["module", ""] = module = fingerprint(first_checks)
        takes_shards = any(formal.stays_sharded for formal in self.signature)
        begins_step = state.ledger.begin_call((self.program, module), takes_shards)
        compares_parameters = len(unchanged) < len(first_checks)  # which FSDP2 frees after the call
        # Shards go on to another graph or to a gather, either of which verifies before anything whole is seen.
        is_urgent = begins_step or compares_parameters or not self.returns_only_shards
        return Agreement(self.group, facts, self.device, unchanged, writes, has_hooks, is_urgent)

    def _watch_backward(self, node: Any, outputs: Sequence[Any], call: int) -> None:
        """Have the graph's backward compare its upstream gradients, and say when it is done."""
        shards, group = {outputs[i].output_nr for i in self.edges if outputs[i].grad_fn is node}, self.group

        @torch.compiler.disable
        def check(grads: Sequence[Tensor | None]) -> None:
            if self.settings.compiler == "inductor" and any(x is not None and internals.is_batched(x) for x in grads):
                raise NotImplementedError(
                    "cp_compile: Inductor cannot run is_grads_batched=True. "
                    'Loop over the batch, or set compiler="eager".'
                )
            given = {i: "a shard" if i in shards else _comparable(x) for i, x in enumerate(grads) if x is not None}
            sharded.check_gradients(group, str(call), given)
            if self.replays:
                group.state.settle()
            group.watch.backward_task = internals.backward_task()

        @torch.compiler.disable
        def done(*_: Any) -> None:
            group.watch.backward_task = None
            group.state.ledger.end_chain()
            verify(group)

        node.register_prehook(check)
        node.register_hook(done)


def _initialised(x: Any, formal: Input) -> Any:
    """Pipelining's trial run passes uninitialised tensors, on which the ranks would not agree."""
    if type(x) is not Tensor or formal.is_state or 0 in x.stride():
        return x
    return x.new_empty_strided(x.shape, x.stride()).copy_(x).zero_()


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
        contents = x._contents
        return x._stored if contents.is_whole else f"a shard of result {contents.identity}, of shape {tuple(x.shape)}"
    if isinstance(x, lazy.LazyTensor):
        return x._whole()
    if isinstance(x, Tensor) and internals.is_foreign_subclass(x):
        return _comparable(internals.local_part(x))
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else tuple(x.shape)
    return x if isinstance(x, int | float) else None
