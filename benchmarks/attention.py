"""Attention beside one device and beside PyTorch's context parallelism.

torchrun --standalone --nproc-per-node 2 benchmarks/attention.py
"""

import argparse
import functools

import harness
import peers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import header, race, row, say

import cp_compile


def program(mask):
    def attention(q, k, v, document):
        if mask in ("causal", "none"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=mask == "causal", enable_gqa=True)
        index = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(
            q, k, v, harness.visible(mask, index[:, None], index, document), enable_gqa=True
        )

    return attention


def step(attention, document, q, k, v, upstream):
    out = attention(q, k, v, document)
    return out, *torch.autograd.grad(out, (q, k, v), upstream)


class Case:
    """The same tensors, whole and sharded."""

    def __init__(self, mask, length, device, dtype, heads=8, kv_heads=8, width=64):
        torch.compiler.reset()
        self.attention, self.document = program(mask), harness.documents(length, length // 16).to(device)
        self.visible = functools.partial(harness.visible, mask, document=self.document)
        shapes = [(1, count, length, width) for count in (heads, kv_heads, kv_heads, heads)]
        self.whole = [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]
        self.sharded = [cp_compile.shard(x.detach(), 2).requires_grad_() for x in self.whole]
        self.local = [x.local.detach() for x in self.sharded]

    def ours(self, tensors, **options):
        compiled = torch.compile(self.attention, backend="cp", dynamic=False, options={"strict": True} | options)
        return functools.partial(step, compiled, self.document, *tensors)


def causal(lengths, device, dtype, repeats):
    say(f"Causal, forward and backward, {dtype}")
    header("tokens", "one device", "PyTorch ring", "ours", "ours, whole inputs", "vs one device", "vs ring")
    for length in lengths:
        case = Case("causal", length, device, dtype)
        ours, ring = case.ours(case.sharded), functools.partial(peers.ring, *case.local)
        harness.assert_same([x.local for x in ours()], ring())
        single = harness.alone(functools.partial(step, case.attention, case.document, *case.whole))
        times = race({"one": single, "ring": ring, "ours": ours, "whole": case.ours(case.whole)}, repeats)
        row(
            length,
            *(f"{x:.3f} s" for x in times.values()),
            *(f"{times[x] / times['ours']:.2f}x" for x in ("one", "ring")),
        )


def masks(lengths, device, dtype, repeats):
    say(f"Masks, {dtype}")
    header("mask", "tokens", "masked SDPA, fwd+bwd", "ours", "ratio", "flex, fwd", "ours", "ratio")
    for mask in ("window", "documents"):
        for length in lengths:
            case = Case(mask, length, device, dtype)
            ours, masked = (
                case.ours(case.sharded),
                functools.partial(peers.masked(case.visible, length, device), *case.local),
            )
            harness.assert_same([x.local for x in ours()], masked())
            training = race({"theirs": masked, "ours": ours}, repeats)
            with torch.no_grad():
                flex = functools.partial(peers.flex(case.visible, length, device), *case.local[:3])
                forward = functools.partial(ours.args[0], *case.sharded[:3], case.document)
                harness.assert_same([forward().local], [flex()])
                inference = race({"theirs": flex, "ours": forward}, repeats)
            cells = [
                (f"{x['theirs']:.3f} s", f"{x['ours']:.3f} s", f"{x['theirs'] / x['ours']:.2f}x")
                for x in (training, inference)
            ]
            row(mask, length, *cells[0], *cells[1])


def strategies(lengths, device, dtype, repeats):
    say(f"Strategies, forward and backward, {dtype}")
    names = ["ring", "all_gather", "all_to_all", "auto"]
    header("mask", "tokens", "heads", *names, "auto / best")
    for mask in ("none", "causal", "window", "documents"):
        for length in lengths:
            for heads, kv_heads in ((8, 8), (8, 1), (3, 3)):
                case = Case(mask, length, device, dtype, heads, kv_heads)
                contenders = {name: case.ours(case.sharded, strategy=name) for name in names}
                for name in names[1:]:
                    harness.assert_same(*([x.local for x in contenders[each]()] for each in (name, "ring")))
                times = race(contenders, repeats * max(1, 4096 // length) ** 2)
                best = min(times[name] for name in names[:-1])
                row(
                    mask,
                    length,
                    f"{heads}/{kv_heads}",
                    *(f"{1e3 * x:.1f} ms" for x in times.values()),
                    f"{times['auto'] / best:.2f}",
                )


if __name__ == "__main__":
    tables = {
        "causal": (causal, [2048, 8192]),
        "masks": (masks, [8192, 16384]),
        "strategies": (strategies, [1000, 2600]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    device = harness.start()
    dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    for name in args.tables:
        table, lengths = tables[name]
        table(args.lengths or lengths, device, dtype, args.repeats)
        say("")
    dist.destroy_process_group()
