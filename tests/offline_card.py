"""Compiles the Triton kernels for a card that is not there. Needs a process without TRITON_INTERPRET.

A stand-in driver sits under the real launch path, so arguments are specialised as they are on a GPU.
"""

import re
import subprocess
from pathlib import Path
from unittest import mock

import torch
import triton
from kernel_cases import build, run_backward
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from cp_compile.kernels import flash
from cp_compile.kernels.flash import tuning
from cp_compile.kernels.total import Total

#: The most shared memory that a program may have, in KiB, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Driver:
    """Records each kernel launched. Triton keeps kernels and limits by device, so each card is its own device."""

    def __init__(self, card):
        self.card, self.launches, self.utils = card, {}, self

    def get_current_device(self):
        return self.card

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[device] * 1024}

    def load_binary(self, name, cubin, shared, device):
        return None, None, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        nested = [kind for kind in source.signature.values() if isinstance(kind, tuple)]
        assert "tensordesc" not in repr(nested), "Triton 3.6 compiles a descriptor in a tuple, but cannot launch it"

        def launch(*args):
            shape = (*args[-2:], metadata.num_warps, metadata.num_stages)
            record = {"kernel": metadata.name, "shape": shape, "shared": metadata.shared}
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
    return {"registers": registers, "spilled": stack, "opcodes": sorted(set(found))}


def forward(problem):
    result = Total.attention(problem.q, problem.v.shape[-1])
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
