"""The Triton kernels compile for each card and fit it. No GPU is needed.

Run as a script, this file compiles `BUILDS` and prints what it finds. The tests read that.
With CP_COMPILE_SWEEP=1 they cover every candidate shape on sm_90, and more cards, which takes minutes.
"""

import json
import os
from dataclasses import replace

import pytest
import torch
from absent_card import SHARED_MEMORY
from kernel_cases import CAUSAL, DISTANCE, SCORE, SMALL, UNSHARDED, add_up, build, every_op, real
from offline_card import compile_copies, compile_for, forward
from uninterpreted import findings_of

from cp_compile.ir import expr
from cp_compile.ir.expr import KV, ROW, H, Q, apply, cast, load
from cp_compile.kernels.flash import shapes

pytestmark = pytest.mark.slow
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
PREFETCH, TMA = "cp.async.cg", "cp.async.bulk.tensor"
KERNELS = ("forward_kernel", "dq_kernel", "dkdv_kernel")
SWEEP = os.environ.get("CP_COMPILE_SWEEP") == "1"
TYPICAL = replace(SMALL, heads=4, kv_heads=2, width=128, dtype=torch.bfloat16)


# These ops depend on the head alone, which compiles quickly.
_PAIRS = [(load(0, [H], x), cast(expr.scalar(0), x)) for x in (torch.float32, torch.float64, torch.int64)]
_SLOPE = add_up(*(real(node) for pair in _PAIRS for node in every_op(*pair)))
_BIAS = apply("add", load(1, [Q], torch.float32), load(1, [apply("floordiv", DISTANCE, 3)], torch.float32))
EVERYTHING = replace(
    SMALL,
    dtype=torch.float16,
    width=7,
    mask=apply("and", CAUSAL, load(2, [KV], torch.bool)),
    score=apply("add", apply("tanh", cast(apply("mul", SCORE, _SLOPE), torch.bfloat16)), _BIAS),
    operands=lambda: [torch.ones(1), torch.ones(64), torch.ones(64, dtype=torch.bool)],
    learned=(0, 1),
    scalars=(3,),
    dropout=0.1,
)
DENSE_BIAS = replace(
    TYPICAL,
    score=apply("add", SCORE, real(load(0, [ROW, KV], torch.float64))),
    operands=lambda: [torch.ones(23, 40, dtype=torch.float64)],
)

_LONG = replace(UNSHARDED, heads=32, kv_heads=8, dtype=torch.bfloat16, grad_lse=False)
# As ``document[q] == document[kv]`` is captured from a model.
_SAME_DOCUMENT = apply("eq", load(0, [Q, expr.const(0)], torch.int64), load(1, [KV], torch.int64))
_DOCUMENT = torch.arange(256) // 200
MASKS = {
    "documents": replace(
        _LONG, mask=apply("and", CAUSAL, _SAME_DOCUMENT), operands=lambda: [_DOCUMENT[:, None], _DOCUMENT]
    ),
    "window": replace(_LONG, mask=apply("and", CAUSAL, apply("lt", DISTANCE, 100))),
}
HOPPER = {f"{mask} {width}": replace(MASKS[mask], width=width) for mask in MASKS for width in (64, 128)}
if not SWEEP:
    HOPPER = {"documents 128": HOPPER["documents 128"]}

#: By name: the card, the case, and whether to compile the backward kernels too.
BUILDS = {
    "typical 80": (80, TYPICAL, SWEEP),
    "typical 90": (90, TYPICAL, SWEEP),
    "typical 100": (100, TYPICAL, SWEEP),
    "widest": (86, replace(TYPICAL, width=256), True),
    "unaligned": (80, replace(TYPICAL, width=40), False),
    "everything": (86, EVERYTHING, True),
    "dense bias": (86, DENSE_BIAS, False),
    "float32": (80, SMALL, False),
}
if SWEEP:
    BUILDS |= {
        "widest 90": (90, replace(TYPICAL, width=256), True),
        "no descriptor": (90, replace(TYPICAL, width=100), True),
        "everything 90": (90, replace(EVERYTHING, width=8), True),
        "float32 90": (90, replace(UNSHARDED, width=64), True),
        "typical 120": (120, TYPICAL, True),
    }


def main():
    found = {name: compile_for(*arguments) for name, arguments in BUILDS.items()}
    found |= {name: compile_for(90, case, tune=SWEEP) for name, case in HOPPER.items()}
    found["copies"] = compile_copies()
    torch.set_float32_matmul_precision("high")
    found["tf32"] = compile_for(*BUILDS["float32"])
    try:
        forward(build(SMALL, torch.device("cpu")))
    except ValueError as error:
        found["on the cpu"] = str(error)
    print(json.dumps(found))


@pytest.fixture(scope="module")
def found():
    return findings_of(__file__)


def candidates(kernel, card, case):
    return shapes.candidates(kernel, divmod(card, 10), case.dtype, case.width)


@pytest.mark.parametrize("name", BUILDS)
def test_fits_shared_memory(found, name):
    card, case, backward = BUILDS[name]
    assert len(found[name]) == (3 if backward else 1)
    for launch in found[name]:
        assert launch["shared"] <= SHARED_MEMORY[card] * 1024
        is_first_choice = tuple(launch["shape"]) == candidates(launch["kernel"], card, case)[0]
        assert is_first_choice == (name != "dense bias")


@pytest.mark.parametrize("card", TENSOR_CORES)
def test_typical_kernels_use_tensor_cores_prefetch_and_hardly_spill(found, card):
    for launch in found[f"typical {card}"]:
        assert {TENSOR_CORES[card], PREFETCH} <= set(launch["opcodes"])
        assert launch["spilled"] <= 64
        assert (TMA in launch["opcodes"]) == (card >= 90)


@pytest.mark.parametrize("name", HOPPER)
def test_candidates_for_sm_90_use_wgmma_and_tma_and_never_spill(found, name):
    count = None if SWEEP else 1
    expected = [(kernel, shape) for kernel in KERNELS for shape in candidates(kernel, 90, HOPPER[name])[:count]]
    assert [(launch["kernel"], tuple(launch["shape"])) for launch in found[name]] == expected
    for launch in found[name]:
        assert {TENSOR_CORES[90], TMA} <= set(launch["opcodes"]), launch
        assert launch["spilled"] == 0, launch


def test_rows_of_any_multiple_of_16_bytes_are_prefetched(found):
    assert PREFETCH in found["unaligned"][0]["opcodes"]


def test_float32_uses_tensor_cores_only_when_torch_allows_tf32(found):
    assert "mma.sync" not in found["float32"][0]["opcodes"]
    assert "mma.sync" in found["tf32"][0]["opcodes"]


def test_copies_move_16_bytes_at_a_time_and_are_launched_again_as_triton_would(found):
    kernels, order = found["copies"].values()
    assert all(launch["is_wide"] and not launch["spilled"] for launch in kernels[:2])
    assert len(kernels) == 8 and order[:10] == order[10:]


def test_cpu_tensors_need_the_interpreter(found):
    assert "TRITON_INTERPRET=1" in found["on the cpu"]


if __name__ == "__main__":
    main()
