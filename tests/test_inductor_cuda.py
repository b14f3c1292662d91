"""Inductor's CUDA code for our graphs is of a shard's size and compiles for sm_90. No GPU is needed.

Run as a script, this file compiles `PROGRAMS` and prints what it finds. The tests read that.
"""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from uninterpreted import findings_of

pytestmark = pytest.mark.slow
RANKS, SHARD = 8, 8192
LENGTH = RANKS * SHARD
VOCABULARY, HIDDEN, MLP, HEADS, KV_HEADS, WIDTH = 128256, 4096, 14336, 32, 8, 128
PASSES = ("forward", "backward")


def llama(device):
    """Llama 3 8B with one layer, at a symbolic length."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=WIDTH,
        use_cache=False,
    )
    with device:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, LENGTH, dtype=torch.int64)
    torch._dynamo.mark_dynamic(ids, 1)
    return model, ids


def dropout(device):
    """Under a checkpoint, on a tensor of 2**33 entries whose shard has 2**30."""

    def program(x):
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return checkpoint(lambda y: F.dropout(y, 0.1).square(), y, use_reentrant=False)

    return program, torch.empty(32, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)


def two_masks(device):
    def program(x, document):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, is_causal=True).sin()
        return F.scaled_dot_product_attention(x, x, x, document[:, None] == document).sum()

    x = torch.empty(1, 2, 1024, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)
    return program, x, torch.empty(1024, dtype=torch.int64, device=device)


PROGRAMS = {"llama": llama, "dropout": dropout}


def main():
    from offline_inductor import compile_for_h100

    found = {name: compile_for_h100(build, RANKS) for name, build in PROGRAMS.items()}
    found["replayed"] = compile_for_h100(two_masks, RANKS, mode="reduce-overhead")
    print(json.dumps(found))


@pytest.fixture(scope="module")
def found():
    return findings_of(__file__)


def wrapper(compiled):
    """The function that allocates and launches, without its comments."""
    body = compiled["code"].split("def call(")[1].split("\nrunner = ")[0]
    return re.sub(r"#.*", "", body)


def allocations(compiled):
    """The shape and the dtype of each buffer on the card. The one symbol is the length."""
    calls = re.findall(r"= empty_strided_cuda(\(.*\))", wrapper(compiled))
    arguments = [eval(re.sub(r"\bs\d+\b", str(LENGTH), call), {"math": math, "torch": torch}) for call in calls]
    return [(shape, dtype) for shape, _, dtype in arguments]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_kernel_has_cubins_for_sm_90(found, program, name):
    compiled = found[program][name]
    assert len(compiled["kernels"]) == compiled["code"].count("@triton_heuristics.") > 0
    for kernel in compiled["kernels"]:
        assert {cubin["card"] for cubin in kernel["cubins"]} == {90}
        assert all(cubin["bytes"] for cubin in kernel["cubins"])


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_work_is_done_on_the_host(found, program, name):
    compiled = found[program][name]
    assert "async_compile.cpp" not in compiled["code"]
    assert not re.findall(r".*(?:\.copy_\(|\.item\(|device_put|_to_copy).*", wrapper(compiled))


@pytest.mark.parametrize(("name", "op"), [("forward", "attention"), ("backward", "attention_backward")])
def test_each_pass_calls_attention_once(found, name, op):
    code = wrapper(found["llama"][name])
    assert re.findall(r"= torch\.ops\.cp_compile\.(attention\w*)\.default\(", code) == [op]
    assert "scaled_dot_product" not in code


@pytest.mark.parametrize("name", PASSES)
def test_kernels_cover_a_shard(found, name):
    """Inductor rounds its hints of sizes up to powers of two."""

    def hint(rows, columns):
        return math.prod(1 << (size - 1).bit_length() for size in (rows, columns))

    sizes = {math.prod(kernel["sizes"].values()) for kernel in found["llama"][name]["kernels"]}
    activations = {size for size in sizes if size > LENGTH} - {hint(VOCABULARY, HIDDEN)}
    assert activations == {hint(SHARD, width) for width in (KV_HEADS * WIDTH, HIDDEN, MLP)}


@pytest.mark.parametrize("name", PASSES)
def test_only_one_number_per_token_is_held_for_the_whole_sequence(found, name):
    compiled = found["llama"][name]
    assert len(set(re.findall(r"\bs\d+\b", wrapper(compiled)))) == 1
    shapes = [shape for shape, _ in allocations(compiled)]
    assert (SHARD, MLP) in shapes
    assert all(math.prod(shape) == LENGTH for shape in shapes if LENGTH in shape)


@pytest.mark.parametrize(("name", "op"), [("forward", "attention"), ("backward", "attention_backward")])
def test_one_cuda_graph_holds_all_attention_whose_plan_is_fixed(found, name, op):
    def calls(code):
        return re.findall(rf"= torch\.ops\.cp_compile\.{op}\.(\w+)\(", code)

    compiled = found["replayed"][name]
    graphs = compiled["code"].split("def call(")[0].split("def partition_")[1:]
    assert list(filter(None, map(calls, graphs))) == [["replayable"] * 2]
    assert calls(wrapper(compiled)) == ["default"]


def drawing_kernel(compiled):
    """The source of the one kernel that makes the mask, known by a multiplier of `noise.uniform`."""
    (source,) = [kernel["source"] for kernel in compiled["kernels"] if str(0x21F0AAAD) in kernel["source"]]
    return source


@pytest.mark.parametrize("name", PASSES)
def test_dropout_draws_each_number_from_its_own_index(found, name):
    source = drawing_kernel(found["dropout"][name])
    assert not re.search(r"rand|triton_helpers\.\w+\(.*BLOCK", source.partition("\n")[2])


@pytest.mark.parametrize("name", PASSES)
def test_dropout_counts_in_64_bits_where_the_shard_fits_32(found, name):
    source = drawing_kernel(found["dropout"][name])
    assert "tl.program_id(0) * XBLOCK" in source
    assert re.search(rf"tl\.full\(\[1\], {LENGTH}, tl\.int64\)", source)
    assert f"{LENGTH * WIDTH}*" not in source  # a head's stride in the whole tensor, times a 32-bit index


@pytest.mark.parametrize("name", PASSES)
def test_dropout_stores_no_indices_numbers_or_mask(found, name):
    large = {dtype for shape, dtype in allocations(found["dropout"][name]) if math.prod(shape) > LENGTH}
    assert large == {torch.bfloat16}


if __name__ == "__main__":
    main()
