"""Trains a Llama on packed documents with FSDP2 x context parallelism and activation checkpointing.

torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py --cp 2 --steps 4 --folder run
torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py --cp 4 --steps 8 --folder run

The second command resumes the first. The global batch is fixed, so the losses do not depend on --cp.
"""

import argparse
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import cp_compile

GLOBAL_BATCH, VOCABULARY = 4, 256


def packed(seed, length):
    """Documents that count by sevens, end to end. Positions restart, and transformers masks accordingly."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(length // 8, length // 2, (9,), generator=generator).tolist()
    positions = torch.cat([torch.arange(size) for size in sizes])[:length]
    ids = (seed + 7 * positions) % VOCABULARY
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


def make_model(layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False, **sizes))


def train(folder, cp, steps, length, layers=2):
    """Returns the loss of each step after those in the checkpoint."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]) // cp, cp), mesh_dim_names=("dp", "cp"))
    model, dp_cp = make_model(layers).to(device), cp_compile.join_meshes(mesh["dp"], mesh["cp"])
    parallel = functools.partial(torch.compile, backend="cp", options={"mesh": mesh["cp"]})
    for number, layer in enumerate(model.model.layers):
        # Dynamo does not enter a checkpoint that it meets after FSDP2's hooks, so each is compiled by itself too.
        block = checkpoint_wrapper(layer)
        block.forward = parallel(block.forward)
        model.model.layers[number] = fully_shard(block, mesh=dp_cp)
    cp_compile.reduce_once(fully_shard(model, mesh=dp_cp))
    compiled = parallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state(step):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), step=step)

    done, losses = 0, []
    if Path(folder, ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]

    data = [packed(seed, length) for seed in range(done * GLOBAL_BATCH, steps * GLOBAL_BATCH)]
    sampler = cp_compile.sampler(data, mesh["cp"], shuffle=False)
    for batch in DataLoader(data, GLOBAL_BATCH // mesh["dp"].size(), sampler=sampler):
        loss = compiled(**{name: x.to(device) for name, x in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        losses.append(mean.item())
        if dist.get_rank() == 0:
            print(f"step {done + len(losses)}  loss {losses[-1]:.5f}", flush=True)
    dcp.save(state(done + len(losses)), checkpoint_id=folder)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
