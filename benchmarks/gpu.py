"""One rank of eight on one GPU: attention beside SDPA and flex attention, a Llama step, and CUDA graphs.

python benchmarks/gpu.py                      # sized for 80 GB; pass shorter --lengths on less
TRITON_INTERPRET=1 python benchmarks/gpu.py   # with no GPU: a tiny dry run, whose times mean nothing

See one_card.py for the other ranks. Our times include the checks, packing and merging around the kernels. The peers are
handed all keys, and merge nothing.
"""

import functools
import statistics
import time
from unittest import mock

import harness
import torch
import torch.nn.functional as F
from harness import Table, assert_same
from one_card import RANKS, rank_of_eight
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cp_compile
from cp_compile.attention import cost
from cp_compile.attention import ops as attention_ops
from cp_compile.attention.schedule import schedule
from cp_compile.backend import backend

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HEADS, KV_HEADS, WINDOW, MEDIAN = (32, 8, 2048, 2048) if HAS_GPU else (8, 2, 40, 40)
SDPA = {"flash": SDPBackend.FLASH_ATTENTION} | ({"cuDNN": SDPBackend.CUDNN_ATTENTION} if HAS_GPU else {})
synchronize = torch.get_device_module(DEVICE).synchronize


def ours(program, **options):
    options |= {"strict": True, "compiler": "inductor" if HAS_GPU else "eager"}
    return torch.compile(program, backend=backend, dynamic=False, options=options)


def step(attention, q, k, v, upstream):
    """Out, dq, dk and dv."""
    out = attention(q, k, v)
    return [out, *torch.autograd.grad(out, (q, k, v), upstream)] if q.requires_grad else [out]


def leaves(*tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def race(contenders, rounds=5, steps=5):
    """The median milliseconds of a step. Contenders take turns, and each runs a few steps without a pause."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds if HAS_GPU else 1):
        for name, function in contenders.items():
            synchronize()
            begin = time.perf_counter()
            for _ in range(steps):
                function()
            synchronize()
            samples[name].append(1e3 * (time.perf_counter() - begin) / steps)
    return {name: statistics.median(times) for name, times in samples.items()}


class Case:
    """Layers of attention alone. Rank 0 holds the first and the last `chunk` tokens."""

    LAYERS = 4

    def __init__(self, mask, width, length):
        torch.compiler.reset()
        self.mask, self.length, self.chunk = mask, length, length // (2 * RANKS)
        self.document = harness.documents(length, MEDIAN).to(DEVICE)
        self.rows = cp_compile.shard(torch.arange(length, device=DEVICE), 0).local
        self.whole = [
            torch.randn(1, length, count, width, device=DEVICE, dtype=torch.bfloat16).transpose(1, 2)
            for count in (HEADS, KV_HEADS, KV_HEADS, HEADS)
        ]

    def visible(self, q, kv):
        return (kv <= q) & (q - kv < WINDOW if self.mask == "window" else self.document[q] == self.document[kv])

    def layers(self, inputs):
        index = torch.arange(self.length, device=DEVICE)
        options = {"is_causal": True} if self.mask == "causal" else {"attn_mask": self.visible(index[:, None], index)}
        return [F.scaled_dot_product_attention(*each, enable_gqa=True, **options) for each in inputs]

    def ours(self, **options):
        """One graph for all layers, as in a model."""
        layers = ours(self.layers, **options)
        *sharded, upstream = (cp_compile.shard(x, 2) for x in self.whole)
        inputs = [[x.detach().requires_grad_() for x in sharded] for _ in range(self.LAYERS)]

        def run():
            outs = layers(inputs)
            return outs[0], *torch.autograd.grad(outs, [x for each in inputs for x in each], [upstream] * self.LAYERS)

        return run

    def repeated(self, function):
        return lambda: [function() for _ in range(self.LAYERS)][-1]

    def flex(self):
        def mask_mod(b, h, row, kv):
            return self.visible(torch.where(row < self.chunk, row, row + (self.length - 2 * self.chunk)), kv)

        q, k, v, upstream = self.whole
        blocks = create_block_mask(mask_mod, None, None, len(self.rows), self.length, DEVICE)
        compiled = torch.compile(flex_attention, dynamic=False, backend="inductor" if HAS_GPU else "eager")
        q, upstream = (x.transpose(1, 2)[:, self.rows].transpose(1, 2) for x in (q, upstream))
        inputs = (x.requires_grad_(HAS_GPU) for x in leaves(q, k, v))  # torch refuses to train it on a CPU
        attention = functools.partial(compiled, block_mask=blocks, enable_gqa=True)
        return self.repeated(functools.partial(step, attention, *inputs, upstream))

    def sdpa(self, kind):
        """The rank's causal tiles are a square for each chunk, and a full rectangle."""
        q, k, v, upstream = self.whole
        first, last, earlier = slice(self.chunk), slice(-self.chunk, None), slice(-self.chunk)
        parts = [
            functools.partial(
                step,
                functools.partial(F.scaled_dot_product_attention, is_causal=rows == columns, enable_gqa=True),
                *leaves(q[:, :, rows], k[:, :, columns], v[:, :, columns]),
                upstream[:, :, rows].clone(),
            )
            for rows, columns in ((first, first), (last, last), (last, earlier))
        ]

        def run():
            with sdpa_kernel(kind):
                return [x for part in parts for x in part()]

        return self.repeated(run)

    def assert_first_chunk(self, function, peer):
        """Its out and dq depend on no other rank's keys, so they are right even with no other rank."""
        expected = [x[:, :, : self.chunk] for x in peer()[:2]]
        assert_same([x.local[:, :, : self.chunk] for x in function()[: len(expected)]], expected)

    def race(self, contenders):
        for function in contenders.values():
            function()
        return {name: total / self.LAYERS for name, total in race(contenders, steps=3).items()}


def sizes(lengths):
    return [(128, length) for length in lengths] + [(64, lengths[-1])] if HAS_GPU else [(16, 256)]


def host_milliseconds(function):
    """What the host spends within our attention op, for both passes of a layer."""
    spent = []

    def timed(method):
        def run(*args):
            begin, result = time.perf_counter(), method(*args)
            spent.append(time.perf_counter() - begin)
            return result

        return run

    engine = attention_ops.Attention
    with (
        mock.patch.object(attention_ops, "_start", timed(attention_ops._start)),
        mock.patch.multiple(engine, forward=timed(engine.forward), backward=timed(engine.backward)),
    ):
        totals = []
        for _ in range(5):
            synchronize()
            function()
            totals.append(1e3 * sum(spent) / Case.LAYERS)
            spent.clear()
    return statistics.median(totals)


def dense(_, lengths):
    strategies = ["all_gather", "ring", "all_to_all"]
    table = Table("gpu-dense", "width", "tokens", *SDPA, *strategies, "host's time for each")
    for width, length in sizes(lengths):
        case = Case("causal", width, length)
        contenders = {name: case.sdpa(kind) for name, kind in SDPA.items()}
        contenders |= {name: case.ours(strategy=name) for name in strategies}
        for name in strategies[:2]:
            case.assert_first_chunk(contenders[name], contenders["flash"])
        times = case.race(contenders)
        best = min(times[name] for name in SDPA)
        cells = [f"{times[name]:.2f} ms" + f", {best / times[name]:.2f}x" * (name in strategies) for name in times]
        hosts = ", ".join(f"{host_milliseconds(contenders[name]):.2f}" for name in strategies)
        table.row(width, length, *cells, f"{hosts} ms")
    table.finish()


def masks(_, lengths):
    """So that both compute the same rows, ranks do not even out their work."""
    table = Table("gpu-masks", "mask", "width", "tokens", "flex", "ours", "speed-up", "host's time")
    with mock.patch.object(cost, "schedule", lambda strategy, problem, balanced=False: schedule(strategy, problem)):
        for mask in ("window", "documents"):
            for width, length in sizes(lengths):
                case = Case(mask, width, length)
                contenders = {"flex": case.flex(), "ours": case.ours(strategy="all_gather")}
                case.assert_first_chunk(contenders["ours"], contenders["flex"])
                times, host = case.race(contenders), host_milliseconds(contenders["ours"])
                cells = (f"{x:.2f} ms" for x in times.values())
                table.row(mask, width, length, *cells, f"{times['flex'] / times['ours']:.2f}x", f"{host:.2f} ms")
    table.finish()


_KINDS = {
    "attention": ("sdpa", "flash", "cudnn", "forward_kernel", "dq_kernel", "dkdv_kernel"),
    "our copies": ("pack_kernel", "combine_kernel", "checksum_kernel"),
}


def profiled(function, steps):
    """Of the time from the first kernel to the last: the milliseconds a step, and the shares by kind of kernel."""
    synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            function()
        synchronize()
    events = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    by_stream = {x.device_resource_id for x in events}
    main = max(by_stream, key=lambda stream: sum(x.device_time for x in events if x.device_resource_id == stream))
    events = [x for x in events if x.device_resource_id == main]  # not NCCL's
    span = max(x.time_range.end for x in events) - min(x.time_range.start for x in events)
    kinds = {"busy": ("",), **_KINDS}
    shares = [sum(x.device_time for x in events if any(word in x.name for word in words)) for words in kinds.values()]
    return span / steps / 1e3, [x / span for x in shares]


def llama(_, lengths):
    """Eight layers of Llama 3 8B with its head. Each step has a new batch, and its loss is read as a logger would."""
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, use_cache=False)
    with DEVICE:
        model = transformers.LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    table = Table("gpu-llama", "batch", "tokens", "step", "busy", *_KINDS, "peak memory")
    length, compiled = lengths[-1], ours(model)
    for name, median in (("one document", 2**40), ("packed documents", MEDIAN)):
        batches = []
        for seed in range(13):
            document = harness.documents(length, median, seed)
            batches.append((torch.randint(config.vocab_size, (1, length)), torch.searchsorted(document, document)))
        batches = iter([(ids, torch.arange(length)[None] - starts) for ids, starts in batches])

        def train(batches=batches):
            ids, positions = (x.to(DEVICE) for x in next(batches))
            loss = compiled(input_ids=ids, position_ids=positions, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        for _ in range(8):
            train()
        torch.cuda.reset_peak_memory_stats()
        milliseconds, shares = profiled(train, 5)
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        table.row(name, length, f"{milliseconds:.0f} ms", *(f"{x:.1%}" for x in shares), peak)
    table.finish()


class Denoiser(nn.Module):
    """Blocks of a diffusion transformer, with heads of 128."""

    def __init__(self, width, blocks):
        super().__init__()
        self.qkv, self.out, self.up, self.down = (
            nn.ModuleList(nn.Linear(a * width, b * width) for _ in range(blocks))
            for a, b in ((1, 3), (1, 1), (1, 4), (4, 1))
        )

    def forward(self, x):
        for qkv, out, up, down in zip(self.qkv, self.out, self.up, self.down):
            q, k, v = qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
            x = x + out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + down(F.gelu(up(F.rms_norm(x, x.shape[-1:]))))
        return x


@torch.no_grad()
def graphs(_, lengths):
    table = Table("gpu-graphs", "width", "tokens a rank", "default", "reduce-overhead", "speed-up")
    for width in (1024, 3072):
        torch.compiler.reset()
        model = Denoiser(width, 4).to(DEVICE, torch.bfloat16)
        x = torch.randn(1, 1024 * RANKS, width, device=DEVICE, dtype=torch.bfloat16)
        contenders = {
            mode: functools.partial(torch.compile(model, backend=backend, mode=mode, dynamic=False), x)
            for mode in ("default", "reduce-overhead")
        }
        for _ in range(3):
            assert_same(*([function().clone()] for function in contenders.values()))
        default, replayed = race(contenders, steps=20).values()
        table.row(width, 1024, f"{default:.2f} ms", f"{replayed:.2f} ms", f"{default / replayed:.2f}x")
    table.finish()


if __name__ == "__main__":
    tables = {"dense": dense, "masks": masks} | ({"llama": llama, "graphs": graphs} if HAS_GPU else {})
    torch.manual_seed(0)
    with rank_of_eight():
        harness.main(__doc__, {name: (table, [16384, 65536]) for name, table in tables.items()}, distributed=False)
