"""Fine-tunes a pretrained model context-parallel beside a copy on one device, then generates with both.

torchrun --standalone --nproc-per-node 2 examples/finetune.py

On a small CPU, CP_COMPILE_COMPILER=eager saves most of the time that compiling takes.
"""

import argparse
import copy
import pydoc_data.topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=128)
args = parser.parse_args()

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
reference = copy.deepcopy(model) if is_first else None
model.forward = torch.compile(model.forward, backend="cp", options={"outputs": "sharded"})

# Python's own manual, which every installation has.
text = "\n".join(pydoc_data.topics.topics.values())[: 8 * args.steps * args.length]
batches = tokenizer(text, return_tensors="pt").input_ids.split(args.length, 1)[: args.steps]


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    for ids in batches:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def complete(model):
    ids = batches[0][:, :64]
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False, pad_token_id=0
    )
    return tokenizer.decode(output[0, 64:])


alone = train(reference)
for step, loss in enumerate(train(model), 1):
    if is_first:
        print(f"step {step:2}  loss {loss:.6f}  on one device {next(alone):.6f}", flush=True)
completion = complete(model)
if is_first:
    print(f"all ranks:  {completion!r}\none device: {complete(reference)!r}")
dist.barrier()
dist.destroy_process_group()
