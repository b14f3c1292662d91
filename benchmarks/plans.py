"""Counted bytes and modelled efficiency at scale, and the time that planning takes. --lengths gives the ranks.

python benchmarks/plans.py
"""

import functools
import time

import torch
import torch.nn.functional as F
from harness import Table, documents, main, seconds

import cp_compile
from cp_compile.attention.cost import MEMORY_LIMIT, Cost
from cp_compile.attention.plan import Plan
from cp_compile.attention.schedule import schedule

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def attention(mask, q, k, v, document):
    i = torch.arange(q.shape[2], device=q.device)
    near = {"causal": True, "window": i[:, None] - i < 1024, "documents": document[:, None] == document}[mask]
    return F.scaled_dot_product_attention(q, k, v, (i <= i[:, None]) & near, enable_gqa=True)


class Layer(torch.nn.Module):
    """Its one parameter says which device to plan for."""

    def __init__(self, mask, device):
        super().__init__()
        self.anchor, self.forward = (
            torch.nn.Parameter(torch.empty(0, device=device)),
            functools.partial(attention, mask),
        )


def plan(mask, ranks, length, device, seed=0):
    q, k = (torch.empty((), dtype=torch.bfloat16).expand(1, heads, length, WIDTH) for heads in (HEADS, KV_HEADS))
    document = documents(length, 2048, seed)
    (call,) = cp_compile.explain(Layer(mask, device), q, k, k, document, world_size=ranks).attention
    return call, document


def scale(_, sizes):
    """Both passes of attention with the GPU speeds. The fixed strategies skip what the mask hides too."""
    names = {"ring": "ring", "all_gather": "all-gather", "all_to_all": "Ulysses"}
    table = Table("scale", "mask", "ranks", "auto takes", "auto", *names.values())

    def cell(cost):
        sent = (cost.forward_bytes + cost.backward_bytes()).mean()
        return f"{cost.efficiency:.2f}, {sent / 2**20:,.0f} MiB" + " (too large)" * (not cost.fits)

    for mask in ("causal", "window", "documents"):
        for ranks in sizes:
            report, _ = plan(mask, ranks, 8192 * ranks, "meta")
            problem, call = report.plan.problem, report.plan.call
            fixed = (
                Cost(schedule(name, problem), problem, call.widths, call.spec.machine, MEMORY_LIMIT) for name in names
            )
            table.row(mask, ranks, report.strategy, *map(cell, (report.plan.cost, *fixed)))
    table.finish()


def planning(_, sizes):
    """One rank's plan, with its routes and tiles, on one thread."""
    torch.set_num_threads(1)
    table = Table("planning", "ranks", "tokens", "causal", "window", "documents")
    for ranks in sizes:
        cells = []
        for mask in ("causal", "window", "documents"):
            report, document = plan(mask, ranks, 16384 * ranks, "meta")
            begin = time.perf_counter()
            assert Plan(report.plan.call, [document] * len(report.plan.masking.operands)).rounds
            cells.append(seconds(time.perf_counter() - begin))
        table.row(ranks, f"{16384 * ranks:,}", *cells)
    table.finish()


if __name__ == "__main__":
    main(__doc__, {"scale": (scale, [8, 64, 512]), "planning": (planning, [8, 64, 512])}, distributed=False)
