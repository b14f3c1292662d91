"""Times contenders in turn within one run, on CPU or GPU. Start a benchmark with torchrun."""

import os
import statistics
import time

import torch
import torch.distributed as dist


def start():
    """Returns this rank's device. A CPU rank gets one thread, and so does the single device it is compared to."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, one thread each"
    say(f"torch {torch.__version__}, {dist.get_world_size()} ranks, {name}\n")
    return device


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def row(*cells):
    say("| " + " | ".join(map(str, cells)) + " |")


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def alone(function):
    """`function` on rank 0, while the others wait."""
    return lambda: function() if dist.get_rank() == 0 else None


def _settle():
    if dist.get_backend() == "nccl":
        torch.cuda.synchronize()
    dist.barrier()


def race(contenders, repeats):
    """The median seconds of each, until the slowest rank is done. One untimed call comes first."""
    samples = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, function in contenders.items():
            _settle()
            begin = time.perf_counter()
            function()
            _settle()
            samples[name].append(time.perf_counter() - begin)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        error = float((a.detach().float() - b.detach().float()).norm() / b.detach().float().norm())
        assert error < (1e-5 if a.dtype == torch.float32 else 2e-2), error


def documents(length, median, seed=0):
    """A document number for each token. Lengths are log-normal with a sigma of 1."""
    generator = torch.Generator().manual_seed(seed)
    sizes = (median * torch.randn(4 * length // median + 8, generator=generator).exp()).long() + 1
    return torch.bucketize(torch.arange(length), sizes.cumsum(0), right=True)


def visible(mask, q, kv, document):
    """The benchmarks' masks, as functions of positions. A window is a tenth of the sequence."""
    if mask == "window":
        return (kv <= q) & (q - kv < len(document) // 10)
    if mask == "documents":
        return (kv <= q) & (document[q] == document[kv])
    return kv <= q if mask == "causal" else (kv <= q) | (kv > q)
