"""Compiles the Triton kernels for a card that is not there. Needs a process without TRITON_INTERPRET.

A stand-in driver sits under the real launch path, so arguments are specialised as they are on a GPU.
"""

import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from absent_card import AbsentCard
from kernel_cases import build, run_backward
from triton.runtime.cache import get_cache_manager

from cp_compile.comm import checksum
from cp_compile.kernels import copies, flash, fused_copies
from cp_compile.kernels.accumulator import Accumulator
from cp_compile.kernels.flash import tuning
from cp_compile.kernels.wire import Field, Packing, Payload, Piece, Record


class Driver(AbsentCard):
    """Records each kernel launched."""

    def __init__(self, card):
        super().__init__(card)
        self.launches, self.order = {}, []

    def launcher_cls(self, source, metadata):
        nested = [kind for kind in source.signature.values() if isinstance(kind, tuple)]
        assert "tensordesc" not in repr(nested), "Triton 3.6 compiles a descriptor in a tuple, but cannot launch it"

        def launch(*args):
            shape = (*(x for x in args[-2:] if isinstance(x, int)), metadata.num_warps, metadata.num_stages)
            record = {"kernel": metadata.name, "shape": shape, "shared": metadata.shared}
            self.order.append(metadata.hash)
            self.launches[metadata.hash] = record | _inspect(metadata)

        return launch


def _inspect(metadata):
    cache = get_cache_manager(metadata.hash)
    cubin, ptx = (cache.get_file(f"{metadata.name}.{suffix}") for suffix in ("cubin", "ptx"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin])
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    found = re.findall(
        r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|cp\.async\.cg|cp\.async\.bulk\.tensor)", Path(ptx).read_text()
    )
    is_wide = bool(re.search(r"ld\.global\.v4.*st\.global\.v4", Path(ptx).read_text(), re.DOTALL))
    return {"registers": registers, "spilled": stack, "opcodes": sorted(set(found)), "is_wide": is_wide}


def forward(problem):
    result = Accumulator.attention(problem.q, problem.v.shape[-1])
    flash.forward(*problem[:5], result)
    return result.result()


def compile_for(card, case, backward=True, tune=False):
    """A record of each kernel that `case` launches: its shape, its bytes and its chief instructions.

    With `tune`, that is every candidate that fits the card.
    """
    driver, problem = Driver(card), build(case, torch.device("cpu"))
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(flash.launch, "_capability", return_value=divmod(card, 10)),
        mock.patch.multiple(tuning, is_wanted=lambda *_: tune, do_bench=lambda run, **_: run() or 1.0, _fastest={}),
    ):
        out, lse = forward(problem)
        if backward:
            run_backward(flash, problem, out, lse, case.learned)
    return list(driver.launches.values())


def compile_copies():
    """A record of each copy kernel, and the kernels that a run of launches takes, with and without our own memory."""
    driver = Driver(90)
    triton.runtime.driver.set_active(driver)
    aligned = torch.zeros(1, 70, 2, 128, dtype=torch.bfloat16).transpose(1, 2)
    shifted = torch.zeros(1 + aligned.numel(), dtype=torch.bfloat16)[1:].view(1, 70, 2, 128).transpose(1, 2)
    lse, calls = torch.zeros(1, 2, 70), []
    for x in (aligned, shifted, aligned.float(), torch.zeros(1, 2, 70, 1), aligned):
        packing = Packing(Record(1, (Field.of(x), Field.of(lse))), np.array([[0, 70, 0, 2, 0]]), 70, x.device)
        payload = Payload(torch.zeros(1 << 17, dtype=torch.uint8), packing)
        calls += [(copies.pack, [x, lse], payload), (copies.combine, [x, lse], [Piece([x, lse])], [payload], True)]
    with mock.patch.object(copies, "is_fused", lambda x: True), mock.patch.object(checksum, "is_fused", lambda x: True):
        for forgets in (False, True):
            for function, *args in calls:
                if forgets:
                    fused_copies._compiled.cache_clear()
                function(*args)
    return {"kernels": list(driver.launches.values()), "order": driver.order}
