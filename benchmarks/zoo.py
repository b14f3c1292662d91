"""Takes each architecture through a short epoch on all ranks, and compares every step with one device.

    torchrun --standalone --nproc-per-node 2 benchmarks/zoo.py

FLOPs are those of the matrix products, convolutions and attention in each rank's graphs, forward and
backward. With a sharded share s, the P ranks together run s + (1 - s) P times what one rank alone does.
"""

import contextlib
import math
import warnings
from typing import NamedTuple
from unittest import mock

import harness
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES
from torch.utils._pytree import tree_leaves

import cp_compile
from cp_compile.attention.engine import Attention
from cp_compile.passes import pipeline
from cp_compile.passes.flops import node_flops

#: The rows and the length of each batch.
TRAINING, EVALUATION, IN_BFLOAT16 = [(4, 181), (3, 150), (2, 167)], (3, 131), (2, 142)
UNDER_INDUCTOR = ["Llama", "Mistral", "Qwen2", "SmolLM3", "Granite", "Mixtral", "GPT-2", "BERT", "ViT", "Flux"]


class Outcome(NamedTuple):
    error: float  # the largest in float32, relative to one device
    bfloat16_error: float  # against float32, as a multiple of one device's own
    share: float  # of the FLOPs that were sharded, in the step where it is least
    fallbacks: list


def step(model, batch):
    """The first output's values, or the loss, and all gradients. A model with no loss gets a mean square."""
    first = next(x for x in tree_leaves(model(**batch)) if isinstance(x, torch.Tensor))
    loss = first if first.ndim == 0 else (first.float() - 0.5).square().mean()
    parameters = [x for x in model.parameters() if x.requires_grad and torch.is_grad_enabled()]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else []
    return [cp_compile.full(first).detach()] + ([torch.cat([x.flatten() for x in grads])] if grads else [])


def graph_flops(graph):
    return sum(map(node_flops, graph.nodes))


@contextlib.contextmanager
def counting(fallbacks):
    """Pairs of FLOPs, the program's and this rank's: of the graphs that compile, and of the attention that runs."""
    flops, run, forward = [], pipeline.run_after_autograd, Attention.forward

    def count_graph(graph, job, until=None):
        graph.eliminate_dead_code()
        before = graph_flops(graph)
        run(graph, job, until)
        if not until:
            flops.append((before, graph_flops(graph)))
            fallbacks.extend(job.fallbacks)

    def count_attention(self):
        call, pairs = self.plan.call, self.plan.cost.pairs
        per_pair = 7 * (call.widths.key + call.widths.value)
        flops.append((pairs.sum() * per_pair, pairs[call.group.rank] * per_pair))
        return forward(self)

    with (
        mock.patch.object(pipeline, "run_after_autograd", count_graph),
        mock.patch.object(Attention, "forward", count_attention),
        torch._inductor.config.patch(fx_graph_cache=False),  # a cached graph would go uncounted
    ):
        yield flops


def epoch(build, group, compiler="eager", sizes=TRAINING, evaluates=True):
    """Training steps of these sizes; then, if it `evaluates`, an evaluation and a step under autocast."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, make_batch = build()
    model.eval()  # no dropout, so that the results can be compared
    compiled = torch.compile(model, backend="cp", options={"compiler": compiler, "mesh": group})
    optimizer, errors, shares, fallbacks = torch.optim.SGD(model.parameters(), 0.01), [], [], []

    def counted_step(batch):
        with counting(fallbacks) as flops:
            found = step(compiled, batch)
        totals = torch.tensor(flops, dtype=torch.float64).sum(0)
        dist.all_reduce(totals[1:], group=group)
        shares.append((group.size() - float(totals[1] / totals[0])) / (group.size() - 1))
        return found

    for size in sizes:
        batch = make_batch(*size)
        found = counted_step(batch)
        errors.append(harness.error(found, step(model, batch)))
        trained = [x for x in model.parameters() if x.requires_grad]
        for x, grad in zip(trained, found[1].split([x.numel() for x in trained])):
            x.grad = grad.view_as(x)
        optimizer.step()
    if not evaluates:
        return Outcome(max(errors), math.nan, min(shares), fallbacks)
    with torch.no_grad():
        batch = make_batch(*EVALUATION)
        errors.append(harness.error(counted_step(batch), step(model, batch)))
    batch = make_batch(*IN_BFLOAT16)
    exact = step(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (harness.error(x, exact) for x in (counted_step(batch), step(model, batch)))
    return Outcome(max(errors), ours / theirs, min(shares), fallbacks)


def tabulate(title, names, compiler):
    warnings.simplefilter("ignore", cp_compile.ShardingWarning)
    table = harness.Table(title, "Architecture", "Error", "Error in bf16", "Sharded FLOPs", "Fallback gathers")
    for name in names:
        error, bfloat16_error, share, fallbacks = epoch(ARCHITECTURES[name], dist.group.WORLD, compiler)
        ops = ", ".join(sorted({x.op.split(".")[1] for x in fallbacks}))
        table.row(name, f"{error:.0e}", f"{bfloat16_error:.1f}x", f"{share:.1%}", ops or "none")
        assert error < 1e-5 and bfloat16_error < 2
    table.finish()


if __name__ == "__main__":
    tables = {
        "zoo": (lambda *_: tabulate("zoo", ARCHITECTURES, "eager"), None),
        "zoo-inductor": (lambda *_: tabulate("zoo-inductor", UNDER_INDUCTOR, "inductor"), None),
    }
    harness.main(__doc__, tables)
