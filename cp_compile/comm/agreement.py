"""Checks that the ranks of a group are doing the same thing, before they exchange anything else.

What the hosts know, such as programs and shapes, they compare without their devices. Values on a device are
summed there, and compared by `verify` once the work that reads them is queued.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cp_compile.comm import collectives
from cp_compile.comm.checksum import Checksum
from cp_compile.comm.group import Group
from cp_compile.compat.tensors import uncounted
from cp_compile.errors import RankMismatchError

_SAME_BATCH = (
    "Every rank of a context-parallel group must pass the same, whole batch. Do not shard it, and replace a "
    "DistributedSampler by cp_compile.sampler. To add data parallelism, pass the group's ranks as the option 'mesh'."
    " If the input is drawn at random, call torch.manual_seed with one seed on all ranks. If it comes from "
    "torch.empty, fill it."
)
_FIXES = {
    "step": "Every rank must make the same compiled calls, backward passes and gathers, in the same order.",
    "module": "Every rank must call the same blocks. If they are picked at random, as in LayerDrop, use one seed.",
    "input": _SAME_BATCH,
    "operand": "Eager ops on a sharded tensor must be the same on every rank, and so must their labels and masks. "
    "For work that differs by rank, call cp_compile.full first.",
    "parameter": "Call torch.manual_seed with one seed before building the model, or load one checkpoint on all ranks.",
    "gradient": "What follows the compiled call, such as the loss and its labels, must be the same on every rank too.",
    "program": "Every rank must compile the same model with the same settings and autocast, on the same branches.",
    "data": "It comes from random numbers or from rounding. Call torch.manual_seed with one seed, or pass it as input.",
}
#: Kernels that each rank picked by timing round differently. Floats may differ by so many times their type's epsilon.
_ROUNDINGS = {2: 2, 4: 64, 8: 64}

#: What is compared, by ``(kind, name, ...)``. The kind is a key of `_FIXES`.
Facts = Mapping[tuple[Any, ...], Any]


def fingerprint(x: Any) -> int:
    data = x if isinstance(x, bytes) else repr(x).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def random_state(device: torch.device) -> int:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return fingerprint(state.numpy().tobytes())


class _Summed(NamedTuple):
    tensor: Tensor
    checksum: Checksum


def _outline(fact: Any) -> Any:
    fact = fact.tensor if isinstance(fact, _Summed) else fact
    return (tuple(fact.shape), fact.dtype) if isinstance(fact, Tensor) else fact


#: Stands for the values in a header while a checksum is on a device.
_AWAITED = -1


class Agreement:
    """One exchange of a header, of the same five words in every check. Only if they differ are details compared.

    The host goes on while it travels, up to the group's next collective.
    """

    def __init__(
        self,
        group: Group,
        facts: Facts,
        device: torch.device | None = None,
        unchanged: Facts | None = None,
        hint: int = 0,
        has_hooks: bool = False,
        is_urgent: bool = True,
    ) -> None:
        """`unchanged` were equal at an earlier check. They are read again if anything differs, even `hint`.

        The generator of `device` is compared by `finish`. The two flags hold for all ranks if they do for one.
        """
        self.group, self._device, state = group, device, group.state
        state.settle()  # so that all ranks have counted the same checks if an earlier one fails
        state.checks += 1
        self.number, self._random = state.checks, random_state(device) if device else 0
        tensors = {key: x for key, x in facts.items() if isinstance(x, Tensor)}
        facts = {**facts, **_summed(tensors, state.checksums.checksums(list(tensors.values())))}
        summed = {key: x for key, x in facts.items() if isinstance(x, _Summed)}
        is_awaited = any(x.checksum.awaited for x in summed.values())
        values = _AWAITED if is_awaited else fingerprint([x.checksum.value for x in summed.values()])
        header = fingerprint([hint, *map(_outline, facts.values())]), values, self._random, has_hooks, is_urgent
        wait = collectives.all_gather_numbers(group, header)

        def compare() -> None:
            outlines, all_values, self._states, self._hooks, self._urgencies = wait()
            if len(set(outlines)) > 1 or (len(set(all_values)) > 1 and _AWAITED not in all_values):
                _compare_details(group, {**state.unverified, **(unchanged or {}), **facts})
            elif _AWAITED in all_values:
                state.unverified |= {(*key, self.number): x for key, x in summed.items()}
            if device:
                collectives.connect(group, device)

        state.precondition = compare

    def has_hooks(self) -> bool:
        """Valid after `finish`."""
        return any(self._hooks)

    def finish(self) -> None:
        """Call after the work is queued. Generators need only agree if it drew from them.

        Unless the check `is_urgent`, values that are still on their way are left to a later `verify`.
        """
        self.group.state.settle()
        if any(self._urgencies):
            verify(self.group)
        other = _first_unlike(self._states)
        if other and self._device and random_state(self._device) != self._random:
            raise RankMismatchError(
                f"cp_compile: the model draws random numbers, but the generators of rank 0 and rank {other} differ. "
                "Call torch.manual_seed with one seed on every rank of the group; shards still get different numbers."
            )


def verify(group: Group) -> None:
    """Compare the values that earlier checks left on the devices. If there are any, it waits for their checksums."""
    state = group.state
    state.settle()
    facts, state.unverified = state.unverified, {}
    if facts:
        _wait_for(group, facts)
        Agreement(group, {("step", ""): "the end of a pass", **facts})
        state.settle()


def _summed(tensors: Facts, checksums: list[Checksum]) -> Facts:
    return {key: _Summed(x, checksum) for (key, x), checksum in zip(tensors.items(), checksums)}


def _wait_for(group: Group, facts: Facts) -> None:
    """The latest first, since the others are then there too."""
    for fact in reversed(list(facts.values())):
        if isinstance(fact, _Summed) and (download := fact.checksum.awaited):
            group.wait_for(download)


def _compare_details(group: Group, facts: Facts) -> None:
    """Raises on every rank, or on none. The ranks are then still in step, and may go on."""
    state = group.state
    state.unverified = {}
    if problem := _first_difference(group, facts):
        state.watchdog.backward_task = None
        state.histories.clear()
        raise RankMismatchError(f"cp_compile: {problem}")


def _first_difference(group: Group, facts: Facts) -> str | None:
    """Tensors are summed afresh, unless they have been written to."""
    tensors = {key: x for key, x in facts.items() if isinstance(x, Tensor)}
    tensors |= {key: x.tensor for key, x in facts.items() if isinstance(x, _Summed) and x.checksum.holds_for(x.tensor)}
    facts = {**facts, **_summed(tensors, Checksum.start(list(tensors.values())))}
    _wait_for(group, facts)
    mine = {key: (_outline(x), x.checksum.value if isinstance(x, _Summed) else 0) for key, x in facts.items()}
    everyone = collectives.all_gather_object(group, mine)
    shared = [key for key in everyone[0] if all(key in each for each in everyone)]
    for key in sorted(shared, key=lambda key: list(_FIXES).index(key[0])):
        (kind, name, *_), (outlines, values) = key, zip(*(each[key] for each in everyone))
        subject, fix = f"the {kind} {name}".strip(), _FIXES[kind]
        if rank := _first_unlike(outlines):
            if kind in ("data", "module", "operand"):  # their outlines are hashes
                return f"{subject} differs between rank 0 and rank {rank}. {fix}"
            return f"{subject} is {outlines[0]} on rank 0 but {outlines[rank]} on rank {rank}. {fix}"
        rank = _first_unlike(values)
        if rank and facts[key].tensor.is_floating_point():
            rank = _first_beyond_rounding(group, facts[key])
        if rank:
            return f"{subject} has different values on rank 0 and rank {rank}. {fix}"
    return None


def _first_unlike(values: Sequence[Any]) -> int:
    """The first rank whose value is not that of rank 0. With none it is 0."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), 0)


def _first_beyond_rounding(group: Group, fact: _Summed) -> int:
    """The first rank with an entry that differs from rank 0's by more than rounding explains. With none it is 0."""
    with uncounted(), torch.no_grad():
        x = fact.tensor.detach()
        first, mine = (each.double() for each in (collectives.broadcast(group, x), x))
        tolerance = _ROUNDINGS.get(x.element_size(), 0) * torch.finfo(x.dtype).eps
        # An entry near zero is a sum of terms of the typical size.
        typical = first.nan_to_num(0.0, 0.0, 0.0).abs().median()
        is_close = (mine == first) | (mine.isnan() & first.isnan())
        is_close |= ((mine - first).abs() <= tolerance * (first.abs() + typical)) & first.isfinite()
        agrees = group.read(is_close.all()).item() and fact.checksum.holds_for(fact.tensor)
    verdicts = collectives.all_gather_object(group, agrees)
    return 0 if all(verdicts) else max(verdicts.index(False), 1)
