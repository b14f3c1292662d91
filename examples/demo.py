"""Trains a small Llama context-parallel on padded batches of changing size, then compares a step with one device's.

torchrun --standalone --nproc-per-node 2 examples/demo.py
"""

import os
import time

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 12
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


def batch(rows):
    """Each row counts by sevens, from anywhere and for up to 3,000 tokens. Shorter ones are padded."""
    lengths = torch.randint(1500, 3000, (rows, 1))
    positions = torch.arange(int(lengths.max()))
    ids, is_token = (torch.randint(256, (rows, 1)) + 7 * positions) % 256, positions < lengths
    inputs = {"input_ids": ids * is_token, "attention_mask": is_token.long(), "labels": ids.where(is_token, -100)}
    return {name: x.to(device) for name, x in inputs.items()}


def measure(model, inputs):
    """The gradients, the seconds, and the bytes of activations kept for the backward pass."""
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    llama.zero_grad()
    begin = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(**inputs).loss
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in llama.parameters()]).cpu()
    weights = {x.untyped_storage().data_ptr() for x in llama.parameters()}
    return (gradients, time.perf_counter() - begin, sum(n for address, n in saved.items() if address not in weights))


say(f"Llama on {ranks} ranks ({device.type}). The first two steps compile, which takes a few minutes.")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1, STEPS + 1):
    inputs = batch(rows=2 + step % 2)
    loss = model(**inputs).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:2}/{STEPS}  batch {tuple(inputs['input_ids'].shape)}  loss {loss.item():.3f}")

inputs = batch(rows=2)
parallel = min((measure(model, inputs) for _ in range(3)), key=lambda result: result[1])
if rank == 0:
    single = min((measure(llama, inputs) for _ in range(3)), key=lambda result: result[1])
    say(f"\nrelative gradient error  {(parallel[0] - single[0]).norm() / single[0].norm():.1e}")
    say(f"{'':24} {'one device, eager':>18} {f'each of {ranks} ranks':>18}")
    say(f"{'step time':24} {single[1]:16.3f} s {parallel[1]:16.3f} s")
    say(f"{'saved activations':24} {single[2] / 2**20:14.1f} MiB {parallel[2] / 2**20:14.1f} MiB")
dist.barrier()
dist.destroy_process_group()
