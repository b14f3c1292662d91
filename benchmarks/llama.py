"""A training step of an unmodified Llama: its time beside the other libraries.

torchrun --standalone --nproc-per-node 2 benchmarks/llama.py
"""

import functools

import harness
import peers
import recipes
import torch
import torch.distributed as dist
from harness import Table, race, seconds

SHORT = 600


def warmed(steps, model, device, is_packed=False):
    """The steps whose results are those of one device, compiled on a short batch."""
    inputs = recipes.batch(SHORT, device, is_packed)
    expected, right = recipes.whole_batch(model)(*inputs), {}
    for name, step in steps.items():
        if step and harness.largest(harness.error(step(*inputs), expected)) < (5e-2 if device.type == "cuda" else 1e-5):
            right[name] = step
    return right


def _agree(results):
    for result in filter(None, results.values()):
        harness.assert_same(result, results["ours"])


def _cell(times, name):
    return f"{seconds(times[name])}, {times[name] / times['ours']:.2f}x" if name in times else "-"


def causal(device, lengths):
    model = recipes.llama(device)
    steps = {"ours": recipes.ours(model), "ring": recipes.pytorch(model)}
    steps |= {"ring, compiled": recipes.pytorch(model, compiles=True), "AutoSP": recipes.autosp(model)}
    peer_names = list(steps)[1:]
    steps = warmed(steps | {"one rank": recipes.one_rank(model)}, model, device)
    table = Table("llama", "tokens", "ours", *peer_names, "one rank", "efficiency")
    for length in lengths:
        calls = {name: functools.partial(step, *recipes.batch(length, device)) for name, step in steps.items()}
        times = race(calls | {"one rank": harness.alone(calls["one rank"])}, _agree, is_warm=True)
        efficiency = times["one rank"] / times["ours"] / dist.get_world_size()
        cells = (_cell(times, name) for name in peer_names)
        table.row(length, seconds(times["ours"]), *cells, seconds(times["one rank"]), f"{efficiency:.2f}")
    table.finish()


def masks(device, lengths):
    table, window = Table("llama-masks", "mask", "tokens", "ours", "all-gather, masked SDPA"), 512
    for mask in ("documents", "window"):
        torch.compiler.reset()
        model = recipes.llama(device, window=window if mask == "window" else None)
        ours = warmed({"ours": recipes.ours(model)}, model, device, mask == "documents")["ours"]
        for length in lengths:
            inputs = recipes.batch(length, device, mask == "documents")
            reach = inputs[1][0] if mask == "documents" else torch.full([length], window - 1, device=device)
            masked = peers.masked(lambda q, kv, reach=reach: (kv <= q) & (q - kv <= reach[q]), length, device)
            steps = {"ours": ours, "theirs": recipes.pytorch(model, masked)}
            times = race({name: functools.partial(step, *inputs) for name, step in steps.items()}, _agree, is_warm=True)
            table.row(mask, length, seconds(times["ours"]), _cell(times, "theirs"))
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"causal": (causal, [2000, 8192, 32768]), "masks": (masks, [8192, 20000])})
