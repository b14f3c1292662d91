"""Checks that the ranks of a group are doing the same thing, before they exchange anything else."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cp_compile import collectives
from cp_compile.checksum import checksum, checksums
from cp_compile.collectives import Group
from cp_compile.errors import RankMismatchError
from cp_compile.torch_internals import real_tensors
from cp_compile.watch import polling

_SAME_BATCH = (
    "Every rank of a context-parallel group must pass the same, whole batch. Do not shard it, and replace a "
    "DistributedSampler by cp_compile.sampler. To add data parallelism, pass the group's ranks as the option 'mesh'."
)
_FIXES = {
    "step": "Every rank must make the same compiled calls, backward passes and gathers, in the same order.",
    "input": _SAME_BATCH,
    "parameter": "Call torch.manual_seed with one seed before building the model, or load one checkpoint on all ranks.",
    "gradient": "What follows the compiled call, such as the loss and its labels, must be the same on every rank too.",
    "program": "Every rank must compile the same model with the same settings, and take the same branches.",
}
#: Checks passed so far, by group. They number the calls alike on all ranks.
_passed: collections.Counter[str] = collections.Counter()

#: What is compared, by ``(kind, name)``. The kind is a key of `_FIXES`.
Facts = Mapping[tuple[str, str], Any]


def fingerprint(x: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(x).encode(), digest_size=7).digest(), "little")


def _outline(fact: Any) -> Any:
    return (tuple(fact.shape), fact.dtype) if isinstance(fact, Tensor) else fact


def random_state(device: torch.device) -> int:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return fingerprint(state.numpy().tobytes().hex())


class Agreement:
    """One exchange of a three-word header. Only if headers differ do the ranks compare details.

    A GPU's checksums are read back behind an event, when the first collective is about to be queued.
    """

    def __init__(
        self,
        group: Group,
        device: torch.device,
        facts: Facts,
        unchanged: Facts | None = None,
        hint: int = 0,
        flag: bool = False,
    ) -> None:
        """`unchanged` were equal at an earlier check. They are read again if anything differs, even `hint`.

        `flag` may differ between the ranks.
        """
        self.group, self.device, self._facts = group, device, {**(unchanged or {}), **facts}
        self._random = random_state(device)
        _passed[group.name] += 1
        self.number = _passed[group.name]
        words = [fingerprint([hint, *map(_outline, facts.values())]), 2 * self._random + flag]
        with real_tensors():  # a selective checkpoint would count these ops, which differ from call to call
            header = torch.tensor(words, device="cpu").to(device, non_blocking=device.type != "cpu")
            tensors = [x for x in facts.values() if isinstance(x, Tensor)]
            data = checksum(checksums(tensors, device)) if tensors else header.new_zeros(())
            headers = torch.stack(collectives.all_gather(group, torch.cat([header, data[None]]))())
            self._headers = headers.to("cpu", non_blocking=True)
        self._arrived = None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
        group.require(self._verify)
        if self._arrived is None:
            group.settle()

    def _verify(self) -> None:
        if self._arrived:
            self.group.watch.wait(polling(self._arrived.query))
        outlines, _, data = zip(*self._headers.tolist())
        facts, self._facts = self._facts, {}
        if len(set(outlines)) == len(set(data)) == 1:
            return
        mine = {key: (_outline(x), int(checksum(x)) if isinstance(x, Tensor) else 0) for key, x in facts.items()}
        everyone: list[Any] = [None] * self.group.size
        dist.all_gather_object(everyone, mine, self.group.process_group)
        if problem := _first_difference(everyone):
            raise RankMismatchError(f"cp_compile: {problem}")

    def any_flag(self) -> bool:
        """Valid after `finish`."""
        return any(word % 2 for _, word, _ in self._headers.tolist())

    def finish(self) -> None:
        """Call after the work. Generators need only agree if it drew from them."""
        self.group.settle()
        states = [word // 2 for _, word, _ in self._headers.tolist()]
        if len(set(states)) > 1 and random_state(self.device) != self._random:
            other = next(rank for rank, state in enumerate(states) if state != states[0])
            raise RankMismatchError(
                f"cp_compile: the model draws random numbers, but the generators of rank 0 and rank {other} differ. "
                "Call torch.manual_seed with one seed on every rank of the group; shards still get different numbers."
            )


def _first_difference(everyone: list[dict[tuple[str, str], Any]]) -> str | None:
    shared = [key for key in everyone[0] if all(key in facts for facts in everyone)]
    for key in sorted(shared, key=lambda key: list(_FIXES).index(key[0])):
        (kind, name), (outline, values) = key, everyone[0][key]
        for rank, (other_outline, other_values) in enumerate(facts[key] for facts in everyone):
            subject = f"the {kind} {name}".strip()
            if outline != other_outline:
                return f"{subject} is {outline} on rank 0 but {other_outline} on rank {rank}. {_FIXES[kind]}"
            if values != other_values:
                return f"{subject} has different values on rank 0 and rank {rank}. {_FIXES[kind]}"
    return None
