"""Our attention on one GPU, kernel by kernel, beside SDPA and compiled flex attention. Forward and backward.

python benchmarks/gpu.py
"""

import functools

import harness
import torch
from attention import program, step
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.testing import do_bench

from cp_compile.backend import backend


def flex(mask, length, document):
    def visible(b, h, q, kv):
        return harness.visible(mask, q, kv, document)

    blocks = torch.compile(create_block_mask)(visible, None, None, length, length)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v, _: compiled(q, k, v, block_mask=blocks, enable_gqa=True)


print(torch.cuda.get_device_name(), "bfloat16, 32 query heads and 8 K/V heads, milliseconds")
print("| mask | width | tokens | flex | auto | triton | SDPA |\n" + "| --- " * 7 + "|")
for mask in ("causal", "window", "documents"):
    for width in (64, 128):
        for length in (8192, 32768):
            torch.compiler.reset()
            document = harness.documents(length, length // 16).cuda()
            shapes = [(1, heads, length, width) for heads in (32, 8, 8, 32)]
            tensors = [torch.randn(x, device="cuda", dtype=torch.bfloat16, requires_grad=True) for x in shapes]
            programs = [flex(mask, length, document)]
            for kernel in ("auto", "triton"):
                programs.append(
                    torch.compile(program(mask), backend=backend, dynamic=False, options={"kernel": kernel})
                )
            programs += [program(mask)] if mask == "causal" else []
            steps = [functools.partial(step, each, document, *tensors) for each in programs]
            for each in steps[1:]:
                harness.assert_same(each(), steps[0]())
            print(f"| {mask} | {width} | {length} | " + " | ".join(f"{do_bench(each):.2f}" for each in steps) + " |")
