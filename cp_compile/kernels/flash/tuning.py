"""Picks a kernel's tile shape by timing the candidates on the card, once per signature and process."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from cp_compile.kernels.flash.shapes import Shape

#: The fewest tiles in a launch that is tuned. The time of a smaller one says more of the host than of the shape.
LEAST_WORK = 2**14
_fastest: dict[Hashable, Shape] = {}


def is_wanted(work: float) -> bool:
    """Whether a launch takes the fastest shape. The shape sets the order of sums, so timing can change last bits."""
    return work >= LEAST_WORK and not torch.are_deterministic_algorithms_enabled()


def fastest(
    signature: Hashable, candidates: Sequence[Shape], run: Callable[[Shape], None], accumulated: Collection[Tensor]
) -> Shape:
    """The first call with a signature waits for the device. It leaves `accumulated`, which `run` adds to, as it was."""
    if signature not in _fastest:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return candidates[0]
        saved = [x.clone() for x in accumulated]
        _fastest[signature] = min(candidates, key=functools.partial(_milliseconds, run))
        for x, before in zip(accumulated, saved):
            x.copy_(before)
    return _fastest[signature]


def _milliseconds(run: Callable[[Shape], None], shape: Shape) -> float:
    try:
        return do_bench(functools.partial(run, shape), warmup=5, rep=25, return_mode="median")
    except triton.OutOfResources:
        return math.inf


def run_first_that_fits(shapes: Sequence[Shape], run: Callable[[Shape], None]) -> None:
    """Triton refuses a shape that the card has no room for before it launches anything."""
    for shape in shapes[:-1]:
        try:
            return run(shape)
        except triton.OutOfResources:
            continue
    return run(shapes[-1])
