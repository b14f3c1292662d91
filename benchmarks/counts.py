"""What one rank of eight launches and copies in both passes of a layer's attention. It needs no GPU.

python benchmarks/counts.py

The engine takes the path of an H100, on meta tensors and torch's fake process group. Nothing on that path can read
from the device, since a meta tensor has nothing to read.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import harness
import torch
import torch.distributed as dist
from harness import Table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cp_compile import expr
from cp_compile.attention.engine import Attention
from cp_compile.attention.ops import describe
from cp_compile.attention.plan import Plan
from cp_compile.attention.spec import Spec
from cp_compile.collectives import Group
from cp_compile.expr import KV, Q, apply
from cp_compile.kernels import cuda_ops, fused_copies
from cp_compile.kernels.flash import launch, template, tuning
from cp_compile.kernels.interface import Upstream
from cp_compile.layout import Layout
from cp_compile.options import Settings

RANKS, TOKENS, HEADS, KV_HEADS, WIDTH = 8, 8192, 32, 8, 128
_CAUSAL = apply("le", KV, Q)
MASKS = {
    "causal": _CAUSAL,
    "window": apply("and", _CAUSAL, apply("lt", apply("sub", Q, KV), 2048)),
    "documents": apply("and", _CAUSAL, apply("eq", *(expr.load(0, [i], torch.int64) for i in (Q, KV)))),
}
CASES = [("causal", "all_to_all"), ("causal", "all_gather"), ("causal", "ring"), ("window", "auto")]
CASES += [("documents", "auto")]


@dataclasses.dataclass
class Counts:
    attention_calls: int = 0
    kernels: int = 0  # beside those
    collectives: int = 0
    bytes_moved: int = 0  # read and written by `kernels`

    def note_kernel(self, *sizes):
        self.kernels += 1
        self.bytes_moved += int(sum(sizes))


class _Counting(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in tree_leaves(each) if isinstance(x, torch.Tensor) and x.is_meta] for each in (args, result)
        )
        if op.namespace == "c10d":
            self.counts.collectives += 1
        elif "attention" in op.name():
            self.counts.attention_calls += 1
        elif inputs and not op.is_view and "empty" not in op.name():
            is_overwritten = op.name() in ("aten::copy_", "aten::zero_")
            self.counts.note_kernel(*(x.nbytes for x in (*inputs[is_overwritten:], *outputs)))
        return result


class _Launches:
    """Stands for a Triton kernel."""

    def __init__(self, name, launched):
        self.__name__, self._launched = name, launched

    def __getitem__(self, grid):
        return lambda *args, **options: self._launched()


def _parcel_bytes(parcel):
    runs = parcel.packing.runs
    return (runs[:, 1] * parcel.packing.record.nbytes(runs[:, 3])).sum()


@contextlib.contextmanager
def as_on_an_h100(counts):
    def attention_call():
        counts.attention_calls += 1

    def pack(tensors, parcel):
        counts.note_kernel(2 * _parcel_bytes(parcel))  # at most

    def combine(targets, pieces, parcels, merges):
        tensors = [*targets, *(x for piece in pieces for x in piece.tensors)]
        counts.note_kernel(*(x.nbytes for x in tensors), *map(_parcel_bytes, parcels))

    kernels = {name: _Launches(name, attention_call) for name in ("forward_kernel", "dq_kernel", "dkdv_kernel")}
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.is_meta)),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
        mock.patch.object(launch, "_capability", lambda device: (9, 0)),
        mock.patch.object(tuning, "LEAST_WORK", float("inf")),
        mock.patch.object(cuda_ops, "builds", cuda_ops.Builds()),
        mock.patch.multiple(fused_copies, pack=pack, combine=combine),
        mock.patch.multiple(template, **kernels),
        _Counting(counts),
    ):
        yield


def count(mask, strategy, rank=0, seed=0):
    """The counts, and the plan."""
    dist.init_process_group("cpu:fake,meta:fake", rank=rank, world_size=RANKS, store=dist.HashStore())
    try:
        q, k, v, grad = (
            torch.empty(1, TOKENS, heads, WIDTH, dtype=torch.bfloat16, device="meta").transpose(1, 2)
            for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
        )
        known = [harness.documents(RANKS * TOKENS, 2048, seed)] if mask == "documents" else []
        operands, layout = [x.to("meta") for x in known], Layout.zigzag(RANKS * TOKENS, RANKS).encode()
        score = apply("where", MASKS[mask], expr.var("score", torch.float32), -torch.inf)
        backends = "CUDNN_ATTENTION", "FLASH_ATTENTION"
        spec = Spec(score, WIDTH**-0.5, 0.0, strategy, "auto", Settings().machine(q.device, RANKS), backends)
        plan = Plan(describe(q, k, v, operands, [], spec.to_text(), layout, layout, Group.of(dist.group.WORLD)), known)
        attention, counts = functools.partial(Attention, plan, q, k, v, operands, None), Counts()
        with as_on_an_h100(counts):
            attention().backward(Upstream(grad, *attention().forward()), [])
        return counts, plan
    finally:
        dist.destroy_process_group()


def launches(_, lengths):
    columns = "mask", "strategy", "attention calls", "other kernels", "collectives", "bytes moved", "in the cost model"
    table = Table("counts", *columns)
    for mask, strategy in CASES:
        everyone, plans = zip(*(count(mask, strategy, rank) for rank in range(RANKS)))
        *numbers, moved = map(max, zip(*map(dataclasses.astuple, everyone)))
        cost = plans[0].cost
        name = cost.schedule.strategy + ", balanced" * cost.schedule.balanced
        table.row(mask, name, *numbers, *(f"{x / 1e9:.2f} GB" for x in (moved, cost.copied_bytes.max())))
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"counts": (launches, [])}, distributed=False)
