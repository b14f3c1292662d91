"""What runs around a compiled graph at every call."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cp_compile.attention.decoding import OpenCaches
from cp_compile.comm.agreement import Agreement, fingerprint, verify
from cp_compile.comm.group import Group
from cp_compile.comm.state import History
from cp_compile.compat.autograd import backward_task, compiled_backward, has_hooks, is_batched, next_node
from cp_compile.compat.distributed import in_pipeline_trial
from cp_compile.compat.dynamo import maybe_mark_dynamic
from cp_compile.compat.tensors import is_faking, is_foreign_subclass, local_part, write_count
from cp_compile.ir.convention import BoundaryShard, CallingConvention, Form, Input, ShardOutput
from cp_compile.options import Settings
from cp_compile.runtime import lazy, lazy_mask, logits, sharded, written
from cp_compile.runtime.activity import Work, activity
from cp_compile.runtime.contents import Contents
from cp_compile.runtime.growing import GrowingCache
from cp_compile.runtime.provenance import provenance


@dataclass(eq=False)
class CompiledGraph:
    """Checks that the ranks agree, unwraps sharded inputs, runs the graph and wraps sharded outputs."""

    compiled: Callable[..., Any]
    convention: CallingConvention
    group: Group
    device: torch.device
    program: int
    settings: Settings
    #: Whether CUDA graphs run its collectives, with no Python ahead of them.
    replays: bool

    #: From the convention's `averaged` inputs to tensors whose gradients will be averaged over the group.
    average: Callable[[Sequence[Tensor], Group, Callable[[], bool]], Sequence[Tensor]]
    work: Work

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        convention = self.convention
        if in_pipeline_trial():
            args = tuple(map(_initialised, args, convention.inputs))
        _check_aliases(args, convention.inputs)
        with contextlib.ExitStack() as stack:
            given = list(args)
            for number, dim in convention.to_shard.items():
                given[number] = stack.enter_context(written.as_shard(args[number], dim, self.settings))
            plain = [
                stack.enter_context(written.writable_local(x)) if formal.is_written_shard else unwrapped(x, formal)
                for x, formal in zip(given, convention.inputs)
            ]
            plain += with_extra_inputs(given, convention)[len(args) :]
            caches = {number: GrowingCache(args[number], grows) for number, grows in convention.caches.items()}
            stack.enter_context(self.group.part(OpenCaches).holding({i: x.read for i, x in caches.items()}))
            # DDP's graph splitting makes a first call on fake tensors, to learn the inputs of the next piece.
            is_alone = self.group.size == 1 or is_faking()
            returned, call = (self.compiled(*plain), 0) if is_alone else self._run(given, plain)
        return self._outputs(args, returned, call, caches)

    def _outputs(
        self, args: Sequence[Any], returned: Sequence[Any], call: int, caches: Mapping[int, GrowingCache]
    ) -> Sequence[Any]:
        convention = self.convention
        outputs = list(returned[: convention.output_count])
        for number, source in convention.grown.items():
            outputs[number] = caches[source].grown(returned[number], f"{call}.{number}")
        for number, output in convention.shards.items():
            outputs[number] = self._wrapped(returned[number], output, returned[output.sizes], f"{call}.{number}")
        for number, head in convention.logits.items():
            outputs[number] = logits.postponed(head, outputs[number], returned[number], [args[i] for i in head.weights])
        for number, (formula, operands) in convention.masks.items():
            outputs[number] = lazy_mask.from_outputs(returned[number], formula, [returned[i] for i in operands])
        for number, key in convention.output_keys.items():
            provenance().keys[outputs[number]] = key
        return convention.with_views(args, outputs) if convention.views else outputs

    def _wrapped(self, local: Tensor, output: ShardOutput, sizes: Tensor, identity: str) -> Tensor:
        length, outer, _ = sizes.shape
        shard = BoundaryShard(output.dim, outer).shard(length, self.group.size)
        boundary = BoundaryShard(output.dim, 1 if output.is_outer_symbolic else outer)
        contents = Contents(local, boundary, self.group, identity, self.settings.gather_timeout)
        contents.shard = shard if output.is_outer_symbolic else None
        contents.is_cache = output.is_cache and not is_faking()
        wrapped = sharded.from_local(local, contents, shard)
        if contents.is_cache and not output.is_written:  # it will grow, and its first length needs no graph of its own
            maybe_mark_dynamic(wrapped, output.dim)
        return wrapped

    def _run(self, args: Sequence[Any], plain: list[Any]) -> tuple[list[Any], int]:
        """The outputs, and the call's number."""
        watchdog, shards = self.group.watchdog, self.convention.shards
        watchdog.timeout = self.settings.timeout
        self.group.state.sums_in_flight.clear()  # of a pass that raised
        numbers = self.convention.averaged if torch.is_grad_enabled() else ()
        parameters = [plain[number] for number in numbers]
        agreement = self._agree(args, has_hooks=any(map(has_hooks, parameters)))
        if parameters:
            for number, x in zip(numbers, self.average(parameters, self.group, agreement.has_hooks)):
                plain[number] = x
        if self.replays:
            self.group.state.settle()
        first_node = next_node()
        with watchdog.forward_pass(), activity.doing(self.work):
            outputs = list(self.compiled(*plain))
        agreement.finish()
        for x in args:
            if isinstance(x, sharded.ShardedTensor) and isinstance(x._contents, Contents):
                x._contents.lineage = x._contents.lineage.compared()
        if not shards:
            self.group.state.checksums.end_chain()
        for number, x in enumerate(outputs):
            if type(x) is Tensor and number not in shards:
                self.group.state.checksums.vouch(x, fingerprint((agreement.number, number)))
        if node := compiled_backward([*outputs, *plain], first_node):
            self._watch_backward(node, outputs, agreement.number)
        return outputs, agreement.number

    def _agree(self, args: Sequence[Any], has_hooks: bool) -> Agreement:
        """Inputs, and buffers that have been written to, are compared at every step. Parameters are at their calls 1,
        2, 4, 8 and so on, and whenever the ranks have written to them a different number of times."""
        facts: dict[tuple[str, str], Any] = {("step", ""): "a compiled call", ("program", "hash"): self.program}
        unchanged: dict[tuple[str, str], Any] = {}
        state, writes, first_checks = self.group.state, 0, []
        for x, formal in zip(args, self.convention.inputs):
            if formal.is_state and isinstance(x, Tensor):
                version = write_count(x)
                history = state.histories.get(x) or state.histories.setdefault(x, History(state.checks, version))
                changes = version - history.version
                history.version = version
                history.calls += 1
                is_due = history.calls.bit_count() == 1 or (changes and not isinstance(x, nn.Parameter))
                table = facts if is_due else unchanged
                table["parameter", formal.name] = _comparable(x)
                writes += changes
                first_checks.append(history.first_check)
            elif formal.form is Form.FORMULA:
                facts |= {("input", f"{formal.name}, part {i},"): part for i, part in enumerate(x._contents.operands)}
            elif "._stored." not in formal.name:  # Dynamo may pass the size of a rank's own shard
                facts["input", formal.name] = _comparable(x)
                facts |= x._contents.lineage.facts(formal.name) if formal.form in (Form.SHARD, Form.CACHE) else {}
        facts["module", ""] = module = fingerprint(first_checks)
        begins_step = state.checksums.begin_call((self.program, module), self.convention.takes_shards)
        compares_parameters = len(unchanged) < len(first_checks)  # which FSDP2 frees after the call
        # Shards go on to another graph or to a gather, either of which verifies before a full tensor is seen.
        returns_only_shards = len(self.convention.shards) == self.convention.output_count
        is_urgent = begins_step or compares_parameters or not returns_only_shards
        return Agreement(self.group, facts, self.device, unchanged, writes, has_hooks, is_urgent)

    def _watch_backward(self, node: Any, outputs: Sequence[Any], call: int) -> None:
        """Have the graph's backward compare its upstream gradients, and say when it is done."""
        shards = {outputs[i].output_nr for i in self.convention.shards if outputs[i].grad_fn is node}
        group = self.group

        @torch.compiler.disable
        def check(grads: Sequence[Tensor | None]) -> None:
            if self.settings.compiler == "inductor" and any(x is not None and is_batched(x) for x in grads):
                raise NotImplementedError(
                    "cp_compile: Inductor cannot run is_grads_batched=True. "
                    'Loop over the batch, or set compiler="eager".'
                )
            given = {i: "a shard" if i in shards else _comparable(x) for i, x in enumerate(grads) if x is not None}
            sharded.check_gradients(group, str(call), given)
            if self.replays:
                group.state.settle()
            group.watchdog.backward_task = backward_task()

        @torch.compiler.disable
        def done(*_: Any) -> None:
            group.watchdog.backward_task = None
            group.state.checksums.end_chain()
            verify(group)

        node.register_prehook(check)
        node.register_hook(done)
        activity.follow(node, self.work)


def _initialised(x: Any, formal: Input) -> Any:
    """Pipelining's trial run passes uninitialised tensors, on which the ranks would not agree."""
    if type(x) is not Tensor or formal.is_state or 0 in x.stride():
        return x
    return x.new_empty_strided(x.shape, x.stride()).copy_(x).zero_()


def unwrapped(x: Any, formal: Input) -> Any:
    if not isinstance(x, lazy.LazyTensor):
        return x
    if formal.form is Form.FORMULA:
        return x._stored.new_empty(()).expand(x.shape)
    if formal.form is Form.CACHE:
        return x._contents.like.new_empty(0)
    if formal.form is Form.SHARD and isinstance(x, sharded.ShardedTensor):
        return sharded.local_for_graph(x)
    if formal.escapes or x._root() is x:
        return lazy.full_view(x)
    # A copy of a view takes no gather of all that it views.
    copy = sharded.full(x)
    is_overlapping = any(size > 1 and not stride for size, stride in zip(x.shape, x.stride()))
    return lazy.full_view(x) if is_overlapping else copy.new_empty_strided(x.shape, x.stride()).copy_(copy)


def _check_aliases(args: Sequence[Any], formals: Sequence[Input]) -> None:
    """To a graph, each of our tensors has a storage of its own."""
    targets = [x for x, formal in zip(args, formals) if formal.is_written and isinstance(x, lazy.LazyTensor)]
    roots = [x._root()._contents for x in args if isinstance(x, lazy.LazyTensor)] if targets else []
    if any(roots.count(x._root()._contents) > 1 for x in targets):
        raise NotImplementedError(
            "cp_compile: a graph writes to a sharded input that shares its storage with another input. "
            "Clone one of them, or make the write out of place."
        )


def with_extra_inputs(args: Sequence[Any], convention: CallingConvention) -> list[Any]:
    def extra(x: Any, operand: int | None) -> Any:
        return x._contents.boundary.length(x) if operand is None else x._contents.operands[operand]

    return [*args, *(extra(args[source], operand) for source, operand in convention.extra_inputs)]


def _comparable(x: Any) -> Any:
    """What all ranks of the group must have in common."""
    if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided:  # most are, and a decoding step is short
        return x
    if isinstance(x, sharded.ShardedTensor):
        contents = x._contents
        if contents.is_materialized or (contents.lineage.history and not x._is_sharded()):
            return x._full()
        return f"a shard of result {contents.identity}, of shape {tuple(x.shape)}"
    if isinstance(x, lazy.LazyTensor):
        return x._full()
    if isinstance(x, Tensor) and is_foreign_subclass(x):
        return _comparable(local_part(x))
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else tuple(x.shape)
    return x if isinstance(x, int | float) else None
