"""Trains a small Llama context-parallel, then compares a step with one device's.

torchrun --standalone --nproc-per-node 2 examples/demo.py
"""

import os
import time

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

LENGTH, STEPS = 4096, 12
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cpu")
if torch.cuda.device_count() >= ranks:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)

torch.manual_seed(0)  # the same weights and the same batches on every rank
sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
llama = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)).to(device)
model = torch.compile(llama, backend="cp")  # the one line


def say(text):
    if rank == 0:
        print(text, flush=True)


def batch():
    """Counting by sevens, from anywhere."""
    return ((torch.randint(256, (1, 1)) + 7 * torch.arange(LENGTH)) % 256).to(device)


def measure(model, ids):
    """The gradients, the seconds, and the bytes of activations kept for the backward pass."""
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    llama.zero_grad()
    begin = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in llama.parameters()]).cpu()
    weights = {x.untyped_storage().data_ptr() for x in llama.parameters()}
    return (gradients, time.perf_counter() - begin, sum(n for address, n in saved.items() if address not in weights))


say(f"Llama, {LENGTH} tokens, {ranks} ranks on {device.type}. The first step compiles, which takes a minute or two.")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1, STEPS + 1):
    ids = batch()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:2}/{STEPS}  loss {loss.item():.3f}")

ids = batch()
parallel = min((measure(model, ids) for _ in range(3)), key=lambda result: result[1])
if rank == 0:
    single = min((measure(llama, ids) for _ in range(3)), key=lambda result: result[1])
    say(f"\nrelative gradient error  {(parallel[0] - single[0]).norm() / single[0].norm():.1e}")
    say(f"{'':24} {'one device, eager':>18} {f'each of {ranks} ranks':>18}")
    say(f"{'step time':24} {single[1]:16.3f} s {parallel[1]:16.3f} s")
    say(f"{'saved activations':24} {single[2] / 2**20:14.1f} MiB {parallel[2] / 2**20:14.1f} MiB")
dist.barrier()
dist.destroy_process_group()
