"""Brings the data behind a mask to the host, where plans are made. All layers of a step share one reading."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.attention.plan import Plan
from cp_compile.comm.agreement import Agreement, fingerprint
from cp_compile.comm.checksum import Checksum
from cp_compile.comm.group import Group
from cp_compile.comm.transfer import Download
from cp_compile.ops.library import define, new_token


def _read(operands: Sequence[Tensor], copied: Sequence[bool], group: Group) -> tuple[list[int], list[Tensor]]:
    """A name for the values of each operand, and the host's copy of those that are `copied`. It waits once."""
    downloads = [Download(x.contiguous()) if wanted else None for x, wanted in zip(operands, copied)]
    checksums = Checksum.start(operands)
    for download in [*(x.awaited for x in checksums), *downloads]:
        if download:
            group.wait_for(download)
    names = [fingerprint((x.shape, x.dtype, checksum.value)) for x, checksum in zip(operands, checksums)]
    return names, [x.tensor if x else _nothing() for x in downloads]


def _nothing() -> Tensor:
    return torch.empty(0, device="cpu")


def names_of(operands: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(_read(operands, [False] * len(operands), Group())[0])


def _digest(
    operands: list[Tensor], copied: list[bool], recipe: str, sources: list[Tensor], sizes: list[int], name: str, _: Any
) -> list[Tensor]:
    group = Group.named(name)
    if group.size == 1:
        names, copies = _read(operands, copied, group)
    else:
        cache = group.state.checksums
        origins = list(map(cache.find, sources))
        key = (recipe, *sizes, *origins) if recipe and all(origins) else None
        names, copies = cache.derived.get(key) or _read(operands, copied, group)
        if key:
            cache.derived[key], copies = (names, copies), [x.clone() for x in copies]
        # Ranks with different masks would send messages of different sizes. Floats may differ by rounding, and
        # for those `compare_plans` has the last word.
        exact = [each for each, x in zip(names, operands) if not x.is_floating_point()]
        Agreement(group, {("step", ""): "a mask", ("data", "behind a mask"): exact}, hint=fingerprint(names))
        group.state.settle()  # a CUDA graph may come next
    return [torch.tensor(names, device="cpu"), *copies, new_token(operands[0])]


def compare_plans(plan: Plan, operands: Sequence[Tensor]) -> None:
    """Call it before a forward pass sends anything."""
    group = plan.call.group
    if group.size > 1 and any(x.is_floating_point() for x in operands):
        Agreement(group, {("step", ""): "a plan", ("data", "behind a mask"): plan.fingerprint})
        group.state.settle()


def _fake(operands: list[Tensor], copied: list[bool], *_: Any) -> list[Tensor]:
    copies = [x.new_empty(x.shape, device="cpu") if wanted else _nothing() for x, wanted in zip(operands, copied)]
    return [torch.empty(len(operands), dtype=torch.int64, device="cpu"), *copies, new_token(operands[0])]


#: Returns, on the host, the operands' names and then a copy or an empty tensor for each; and a token.
#: If there is a `recipe`, the operands are that function of the graph's inputs `sources` and of `sizes`.
digest = define(
    "digest(Tensor[] operands, bool[] copied, str recipe, Tensor[] sources, SymInt[] sizes, str group, Tensor? token)"
    " -> Tensor[]",
    _digest,
    _fake,
)
