"""A training step of an unmodified Llama, on all ranks and on one.

torchrun --standalone --nproc-per-node 2 benchmarks/llama.py
"""

import argparse
import functools

import harness
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lengths", type=int, nargs="+", default=[8192])
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
device = harness.start()
sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "num_key_value_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=2, use_cache=False, **sizes)).to(device)
myself, _ = dist.new_subgroups(1)
models = {
    "eager": model,
    "one rank": torch.compile(model, backend="cp", dynamic=False, options={"mesh": myself}),
    "all ranks": torch.compile(model, backend="cp", dynamic=False, options={"strict": True}),
}


def step(model, ids):
    with torch.autocast(device.type, enabled=device.type == "cuda", dtype=torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    grads = torch.autograd.grad(loss, list(model.parameters()))
    return [x.bfloat16() if x.is_cuda else x for x in (loss, *grads)]


harness.header("tokens", "eager, one device", "ours, one rank", "ours, all ranks", "vs eager", "vs one rank")
for length in args.lengths:
    ids = torch.randint(4096, (1, length), device=device)
    steps = {name: functools.partial(step, each, ids) for name, each in models.items()}
    harness.assert_same(steps["all ranks"](), steps["eager"]())
    times = harness.race(
        {name: x if name == "all ranks" else harness.alone(x) for name, x in steps.items()}, args.repeats
    )
    ratios = (f"{times[name] / times['all ranks']:.2f}x" for name in ("eager", "one rank"))
    harness.row(length, *(f"{x:.2f} s" for x in times.values()), *ratios)
dist.destroy_process_group()
