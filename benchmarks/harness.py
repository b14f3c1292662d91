"""Times contenders in turn within one run, on CPU or GPU, and writes the tables and plots of the docs."""

import argparse
import ctypes
import gc
import math
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

DOCS = Path(__file__).parent.parent / "docs"
options = argparse.Namespace(docs=False, seconds=10.0)


def main(description, tables, distributed=True):
    """Runs the tables that the command line names. Each is a function of the device and its lengths."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--seconds", type=float, default=options.seconds, help="for which a row is repeated")
    parser.add_argument("--docs", action="store_true", help="write the results into the docs")
    parser.parse_args(namespace=options)
    device = _start() if distributed else None
    for name in options.tables:
        function, lengths = tables[name]
        torch.compiler.reset()
        function(device, options.lengths or lengths)
    if distributed:
        dist.destroy_process_group()


def _start():
    """A CPU rank gets one thread, and so does the single device that it is compared to."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)
    return device


def _is_first():
    return not dist.is_initialized() or dist.get_rank() == 0


def _machine():
    if not dist.is_initialized():
        return f"torch {torch.__version__}, one process."
    if dist.get_backend() == "fake":
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
        return f"torch {torch.__version__}, rank 0 of {dist.get_world_size()}, on {card}."
    is_gpu = dist.get_backend() == "nccl"
    name = torch.cuda.get_device_name() if is_gpu else f"one CPU core ({torch.backends.cpu.get_cpu_capability()})"
    return f"torch {torch.__version__}, {dist.get_world_size()} ranks, each on {name}."


class Table:
    """Prints rows as they come. With --docs it replaces the table of its name in the docs."""

    def __init__(self, name, *columns):
        self.name, self.lines, self.curves = name, [], {}
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        self.lines.append("| " + " | ".join(map(str, cells)) + " |")
        if _is_first():
            print(self.lines[-1], flush=True)

    def point(self, curve, x, y):
        self.curves.setdefault(curve, []).append((x, y))

    def finish(self, y_label=None, machine=None):
        if not _is_first():
            return
        machine = machine or _machine()
        print(machine + "\n", flush=True)
        if options.docs:
            lines = [*self.lines, "", machine] + ["", f"![{y_label}]({self.name}.png)"] * bool(self.curves)
            start = f"<!-- {self.name} -->\n"
            (page,) = (page for page in DOCS.glob("*.md") if start in page.read_text())
            before, rest = page.read_text().split(start)
            page.write_text(before + start + "\n".join(lines) + rest[rest.index("\n<!-- end -->") :])
            if self.curves:
                self._plot(y_label)

    def _plot(self, y_label):
        from matplotlib.figure import Figure

        axes = Figure(figsize=(6, 3.2), layout="constrained").subplots()
        for name, points in self.curves.items():
            axes.plot(*zip(*points), marker="o", label=name)
        axes.set(xlabel="tokens", ylabel=y_label, xlim=0, ylim=0)
        axes.legend()
        axes.figure.savefig(DOCS / f"{self.name}.png", dpi=90)


def alone(function):
    """`function` on rank 0, while the others wait."""
    return lambda: function() if dist.get_rank() == 0 else None


def largest(number):
    """Over the ranks."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, number)
    return max(everyone)


def _settle():
    if dist.get_backend() == "nccl":
        torch.cuda.synchronize()
    dist.barrier()


def timed(function):
    """The result, and the seconds until the slowest rank is done."""
    _settle()
    begin = time.perf_counter()
    result = function()
    _settle()
    return result, time.perf_counter() - begin


def race(contenders, check, is_warm=False, most_rounds=math.inf):
    """The median seconds of each. `check` gets the results of a first round, which counts only if `is_warm`."""

    def once_compiled(function):
        graphs, outcome = counters["stats"]["unique_graphs"], timed(function)
        return timed(function) if is_warm and largest(counters["stats"]["unique_graphs"] - graphs) else outcome

    first = {name: once_compiled(function) for name, function in contenders.items()}
    check({name: result for name, (result, _) in first.items()})
    samples = {name: [seconds] * is_warm for name, (_, seconds) in first.items()}
    del first
    while not all(samples.values()) or largest(sum(map(sum, samples.values()))) < options.seconds:
        for name, function in contenders.items():
            samples[name].append(timed(function)[1])
        if len(samples[name]) >= most_rounds:
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def return_freed_memory():
    """From now on, at once. A tensor that lands in a hole of the heap, left from before, still stays resident."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD
    libc.malloc_trim(0)


def peak_bytes(function, device):
    """The most memory that a rank needs beyond what it holds already: resident on a CPU, allocated on a GPU."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function()
        return result, largest(torch.cuda.max_memory_allocated() - before)
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    result = function()
    return result, largest(status("VmHWM") - before)


def seconds(x):
    return f"{1e3 * x:.3g} ms" if x < 0.9995 else f"{x:.3g} s"


def beside_ours(times, name):
    return f"{seconds(times[name])}, {times[name] / times['ours']:.2f}x"


def error(actual, expected):
    """The worst relative one among pairs of tensors."""
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(actual, expected, strict=True)]
    return max(float((a - b).norm() / b.norm()) for a, b in pairs)


def assert_same(actual, expected):
    actual = list(actual)
    found = error(actual, expected)
    assert found < (2e-2 if actual[0].dtype == torch.bfloat16 or actual[0].is_cuda else 1e-5), found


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
