"""Bytes and balance counted from real plans, and the time that planning takes. Needs one process and no GPU.

python benchmarks/plans.py
"""

import functools
import resource
import time

import torch
import torch.nn.functional as F
from harness import documents
from transformers import LlamaConfig, LlamaForCausalLM

import cp_compile
from cp_compile.attention.plan import Plan

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def attention(mask, q, k, v, document):
    i = torch.arange(q.shape[2], device=q.device)
    near = {"causal": True, "window": i[:, None] - i < 1024, "documents": document[:, None] == document}[mask]
    return F.scaled_dot_product_attention(q, k, v, (i <= i[:, None]) & near, enable_gqa=True)


class Layer(torch.nn.Module):
    """Its one parameter says which device to plan for."""

    def __init__(self, mask, device):
        super().__init__()
        self.anchor, self.forward = (
            torch.nn.Parameter(torch.empty(0, device=device)),
            functools.partial(attention, mask),
        )


def plan(mask, ranks, length, device, seed=0):
    q, k = (torch.empty((), dtype=torch.bfloat16).expand(1, heads, length, WIDTH) for heads in (HEADS, KV_HEADS))
    document = documents(length, 2048, seed)
    (call,) = cp_compile.explain(Layer(mask, device), q, k, k, document, world_size=ranks).attention
    return call, document


print("Forward pass, 8192 tokens a rank. Documents: the worst of 5 draws.")
print("| mask | ranks | speeds assumed | strategy | bytes / all-gather's | busiest / mean |\n" + "| --- " * 6 + "|")
for mask, seeds in (("window", 1), ("documents", 5)):
    for ranks in (8, 64):
        for device, name in (("cpu", "CPU"), ("meta", "GPU")):
            calls = [plan(mask, ranks, 8192 * ranks, device, seed)[0] for seed in range(seeds)]
            everything = ranks * (ranks - 1) * 8192 * KV_HEADS * 2 * WIDTH * 2
            share = max(sum(call.bytes_sent) / everything for call in calls)
            names = " or ".join(sorted({call.strategy for call in calls}))
            print(f"| {mask} | {ranks} | {name} | {names} | {share:.3f} | {max(x.imbalance for x in calls):.3f} |")

print("\nPlanning 1,048,576 tokens on 64 ranks, with one rank's routes and tiles, on one thread")
torch.set_num_threads(1)
for mask in ("causal", "window", "documents"):
    call, document = plan(mask, 64, 2**20, "meta")
    begin = time.perf_counter()
    steps = Plan(call.plan.call, [document] * len(call.plan.masking.operands)).steps
    print(f"{mask}: {time.perf_counter() - begin:.2f} s ({call.strategy})")

print("\nexplain on the shape of Llama-3-8B")
sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
with torch.device("meta"):
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_hidden_layers=32, use_cache=False, **sizes)).bfloat16()
ids, begin = torch.zeros(1, 2**20, dtype=torch.long), time.perf_counter()
print(cp_compile.explain(llama, input_ids=ids, labels=ids, world_size=64))
print(
    f"\n{time.perf_counter() - begin:.0f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB"
)
