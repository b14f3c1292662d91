"""One rank of eight on one GPU, beside flash and cuDNN SDPA and compiled flex attention. Forward and backward.

python benchmarks/gpu.py                                   # sized for 80 GB; pass shorter --lengths on less
TRITON_INTERPRET=1 python benchmarks/gpu.py --device cpu   # a tiny dry run, whose times mean nothing

The other seven ranks are torch's fake process group, so no time is spent on a network. Our times include the checks,
packing and merging around the kernels, and a copy in the place of each transfer. The peers are handed all keys, and
merge nothing. "Kernels alone" is our Triton kernels with nothing around them. So that all contenders compute the same
rows, the strategy is all_gather, and ranks do not even out their work.
"""

import argparse
import functools
import statistics
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, documents, visible
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cp_compile
from cp_compile.attention import cost
from cp_compile.attention.schedule import schedule
from cp_compile.backend import backend
from cp_compile.kernels import flash

RANKS = 8
KERNELS = ("auto", "triton")
SDPA = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def echoing(all_to_all):
    """The fake group delivers nothing. With this, a rank gets what it sent, over and over: ranks seem to agree."""

    def exchange(incoming, outgoing, *args, **kwargs):
        work = all_to_all(incoming, outgoing, *args, **kwargs)
        if len(outgoing) == 0:
            incoming.zero_()
        else:
            for slot in incoming.split(len(outgoing)):
                slot.copy_(outgoing[: len(slot)])
        return work

    return exchange


def step(attention, q, k, v, upstream):
    """Out, dq, dk and dv."""
    out = attention(q, k, v)
    return [out, *torch.autograd.grad(out, (q, k, v), upstream)] if q.requires_grad else [out]


def leaves(*tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


class Case:
    """One problem. Rank 0 holds the first and the last `chunk` tokens.

    The upstream gradient is zero in other ranks' rows, so that the whole problem's gradients are those of this rank.
    """

    def __init__(self, mask, width, length, settings):
        torch.compiler.reset()
        self.mask, self.length, self.chunk, self.settings = mask, length, length // (2 * RANKS), settings
        self.document = documents(length, length // 16).to(settings.device)
        self.rows = cp_compile.shard(torch.arange(length, device=settings.device), 0).local
        heads, kv_heads = settings.heads
        q, k, v, upstream = (
            torch.randn(1, length, count, width, device=settings.device, dtype=torch.bfloat16).transpose(1, 2)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        upstream[:, :, self.chunk : -self.chunk] = 0
        self.whole = *leaves(q, k, v), upstream

    def visible(self, q, kv):
        if self.mask == "window":  # of one size at all lengths, so that its kernels compile once
            return (kv <= q) & (q - kv < self.settings.window)
        return visible(self.mask, q, kv, self.document)

    def attention(self, q, k, v):
        if self.mask == "causal":
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        index = torch.arange(self.length, device=q.device)
        return F.scaled_dot_product_attention(q, k, v, self.visible(index[:, None], index), enable_gqa=True)

    def compiled(self, **options):
        return torch.compile(self.attention, backend=backend, dynamic=False, options={"strict": True} | options)

    def on_one_rank(self, kernel):
        """Our true results for this rank's rows, from a group of one."""
        out, dq, dk, dv = step(self.compiled(mesh=self.settings.alone, kernel=kernel, compiler="eager"), *self.whole)
        return [out.detach()[:, :, self.rows], dq[:, :, self.rows], dk, dv]

    def ours(self, kernel):
        attention = self.compiled(mesh=dist.group.WORLD, kernel=kernel, strategy="all_gather")
        *inputs, upstream = (cp_compile.shard(x.detach(), 2) for x in self.whole)
        return functools.partial(step, attention, *(x.requires_grad_() for x in inputs), upstream)

    def flex(self):
        def mask_mod(b, h, row, kv):
            return self.visible(torch.where(row < self.chunk, row, row + (self.length - 2 * self.chunk)), kv)

        q, k, v, upstream = self.whole
        blocks = create_block_mask(mask_mod, None, None, len(self.rows), self.length, q.device)
        compiled = torch.compile(flex_attention, dynamic=False, backend="inductor" if q.is_cuda else "eager")
        # Torch refuses to train flex attention on a CPU.
        inputs = (x.requires_grad_(q.is_cuda) for x in leaves(q[:, :, self.rows], k, v))
        attention = functools.partial(compiled, block_mask=blocks, enable_gqa=True)
        return functools.partial(step, attention, *inputs, upstream[:, :, self.rows])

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

        return run

    def assert_first_chunk(self, actual, expected):
        """Its out and dq depend on no other rank's keys, so they are right even on the fake group."""
        assert all(x.isfinite().all() for x in actual)
        assert_same(*([x[:, :, : self.chunk] for x in results[:2]] for results in (actual, expected)))


def kernels_alone(ours, rows):
    """A function that repeats the calls that `ours` makes to the Triton kernels."""
    forward, backward = mock.Mock(wraps=flash.forward), mock.Mock(wraps=flash.backward)
    with mock.patch.multiple(flash, forward=forward, backward=backward):
        ours()
    calls = [functools.partial(flash.forward, *call.args) for call in forward.call_args_list]
    calls += [functools.partial(flash.backward, *call.args) for call in backward.call_args_list]
    positions = torch.cat([call.args[3].q_positions for call in forward.call_args_list])
    assert positions.unique().equal(rows), "the rank computes other rows than the peers"
    return lambda: [list(call()) for call in calls]


def checked_contenders(case):
    """By name. Each of our kernels is checked on one rank, against the other and against the peers."""
    expected = case.on_one_rank("triton")
    assert_same(case.on_one_rank("auto"), expected)
    contenders = {kernel: case.ours(kernel) for kernel in KERNELS}
    for ours in contenders.values():
        case.assert_first_chunk([x.local for x in ours()], expected)
    contenders["kernels alone"] = kernels_alone(contenders["triton"], case.rows)
    if case.mask != "causal":
        contenders["flex"] = case.flex()
        results = contenders["flex"]()
        assert_same(results, expected[: len(results)])
        return contenders
    contenders |= {name: case.sdpa(kind) for name, kind in SDPA.items()}
    by_flash = contenders["flash"]()
    case.assert_first_chunk(by_flash, expected)
    try:
        assert_same(contenders["cuDNN"](), by_flash)
    except RuntimeError as error:
        print(f"cuDNN cannot run this case: {error}", file=sys.stderr)
        del contenders["cuDNN"]
    return contenders


def race(contenders, settings):
    """The median milliseconds of a step. Contenders take turns, and each runs a few steps without a pause."""
    synchronize, samples = torch.get_device_module(settings.device).synchronize, {name: [] for name in contenders}
    for _ in range(settings.rounds):
        for name, function in contenders.items():
            synchronize()
            begin = time.perf_counter()
            for _ in range(settings.steps):
                function()
            synchronize()
            samples[name].append(1e3 * (time.perf_counter() - begin) / settings.steps)
    return {name: statistics.median(times) for name, times in samples.items()}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(mask, settings):
    peers, ours = list(SDPA) if mask == "causal" else ["flex"], [*KERNELS, "kernels alone"]
    names = ["width", "tokens", *(f"{name}, ms" for name in peers + ours), *(f"speed of {name}" for name in ours)]
    print(f"\n### {mask}\n\nSpeeds are relative to the fastest of: {', '.join(peers)}.\n")
    row(*names)
    row(*["---"] * len(names))
    for width in settings.widths:
        for length in settings.lengths:
            times = race(checked_contenders(Case(mask, width, length, settings)), settings)
            best = min(times[name] for name in peers if name in times)
            cells = [f"{times[name]:.2f}" if name in times else "n/a" for name in peers + ours]
            row(width, length, *cells, *(f"{best / times[name]:.2f}x" for name in ours))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--masks", nargs="+", default=["causal", "window", "documents"])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32768, 131072], help="multiples of 16")
    parser.add_argument("--heads", type=int, nargs=2, default=[32, 8], help="of queries, and of keys and values")
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="in a round")
    if parser.parse_args().device == "cpu":
        parser.set_defaults(widths=[16], lengths=[256], heads=[2, 1], window=40, rounds=1, steps=1)
    settings = parser.parse_args()
    name = torch.cuda.get_device_name() if settings.device == "cuda" else "a dry run on the CPU"
    print(f"torch {torch.__version__}, {name}, rank 0 of {RANKS}, bfloat16, forward and backward.")
    print("{} query heads, {} K/V heads, windows of {} tokens.".format(*settings.heads, settings.window))

    torch.manual_seed(0)
    dist.init_process_group("fake", rank=0, world_size=RANKS)
    settings.alone = dist.new_group([0])
    with (
        mock.patch.object(dist, "all_to_all_single", echoing(dist.all_to_all_single)),
        mock.patch.object(cost, "schedule", lambda strategy, problem, balanced=False: schedule(strategy, problem)),
    ):
        for mask in settings.masks:
            table(mask, settings)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
