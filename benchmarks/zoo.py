"""Trains one step of each architecture on all ranks, and compares it with one device.

torchrun --standalone --nproc-per-node 2 benchmarks/zoo.py

FLOPs are those of the matrix products, convolutions and attention in each rank's graphs, forward and
backward. With a sharded share s, the P ranks together run s + (1 - s) P times what one rank alone does.
"""

import math
import warnings
from unittest import mock

import harness
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import cp_compile
from cp_compile.attention.engine import Attention
from cp_compile.passes.nodes import packet, value, values
from cp_compile.passes.pipeline import Pipeline


def step(model, batch):
    """The loss and all gradients. A model with no loss gets the mean square of its first output."""
    output = model(**batch)
    first = next(x for x in tree_leaves(output) if isinstance(x, torch.Tensor))
    loss = first if first.ndim == 0 else (first - 0.5).square().mean()
    grads = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)
    return loss.detach(), torch.cat([x.flatten() for x in grads])


def graph_flops(graph):
    total = 0
    for node in graph.nodes:
        if "grouped_mm" in str(node.target):
            rows, weights = values(node.args[:2])
            total += 2 * math.prod(rows.shape) * weights.shape[-1] * len(tree_leaves(value(node)))
        elif packet(node) in flop_registry:
            total += flop_registry[packet(node)](*values(node.args), out_val=value(node), **values(node.kwargs))
    return total


def evaluate(name, group):
    """The relative error of loss and gradients, the sharded share of FLOPs, and the fallback gathers."""
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    model.eval()  # no dropout, so that the results can be compared
    flops, fallbacks = [], []  # pairs: of the program, and of this rank
    run, forward = Pipeline.run, Attention.forward

    def count_graph(self, graph, until=None):
        graph.eliminate_dead_code()
        before = graph_flops(graph)
        run(self, graph, until)
        if not until:
            flops.append((before, graph_flops(graph)))
            fallbacks.extend(self.fallbacks)

    def count_attention(self):
        call, pairs = self.plan.call, self.plan.cost.pairs
        per_pair = 7 * (call.widths.key + call.widths.value)
        flops.append((pairs.sum() * per_pair, pairs[call.group.rank] * per_pair))
        return forward(self)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="cp", dynamic=False, options={"compiler": "eager", "mesh": group})
    with mock.patch.object(Pipeline, "run", count_graph), mock.patch.object(Attention, "forward", count_attention):
        actual = step(compiled, batch)
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(actual, step(model, batch)))
    totals = torch.tensor(flops, dtype=torch.float64).sum(0)
    dist.all_reduce(totals[1:], group=group)
    return error, (group.size() - float(totals[1] / totals[0])) / (group.size() - 1), fallbacks


def zoo(device, _):
    warnings.simplefilter("ignore", cp_compile.ShardingWarning)
    table = harness.Table("zoo", "Architecture", "Error", "Sharded FLOPs", "Fallback gathers")
    for name in ARCHITECTURES:
        error, share, fallbacks = evaluate(name, dist.group.WORLD)
        ops = ", ".join(sorted({x.op.split(".")[1] for x in fallbacks}))
        table.row(name, f"{error:.0e}", f"{share:.1%}", f"{len(fallbacks)} ({ops})" if fallbacks else 0)
        assert error < 1e-5
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"zoo": (zoo, None)})
