"""What one rank of eight launches and copies in both passes of a layer's attention. It needs no GPU.

python benchmarks/counts.py

The engine takes the path of an H100, on meta tensors and torch's fake process group. Nothing on that path can read
from the device, since a meta tensor has nothing to read.
"""

import contextlib
import dataclasses
import statistics
import timeit
from unittest import mock

import harness
import torch
import torch.distributed as dist
import triton
from absent_card import AbsentCard
from harness import Table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cp_compile.attention import ops
from cp_compile.ir import expr
from cp_compile.ir.expr import KV, Q, apply
from cp_compile.ir.layout import Layout
from cp_compile.ir.spec import Spec
from cp_compile.kernels import cuda_ops, fused_copies
from cp_compile.kernels.flash import launch, template, tuning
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


def _payload_bytes(payload):
    runs = payload.packing.runs
    return (runs[:, 1] * payload.packing.record.nbytes(runs[:, 3])).sum()


@contextlib.contextmanager
def as_on_an_h100():
    with (
        mock.patch.object(torch.Tensor, "is_cuda", torch.Tensor.is_meta),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
        mock.patch.object(launch, "_capability", lambda device: (9, 0)),
        mock.patch.object(tuning, "LEAST_WORK", float("inf")),
        mock.patch.object(cuda_ops, "builds", cuda_ops.Builds()),
    ):
        yield


@contextlib.contextmanager
def layer(mask, strategy, rank):
    """A function that runs both passes through our two ops, and their plan."""
    dist.init_process_group("cpu:fake,meta:fake", rank=rank, world_size=RANKS, store=dist.HashStore())
    q, k, v, grad = (
        torch.empty(1, TOKENS, heads, WIDTH, dtype=torch.bfloat16, device="meta").transpose(1, 2)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    known = [harness.documents(RANKS * TOKENS, 2048)] if mask == "documents" else []
    digest = [torch.tensor([rank]), *known] if known else []
    score = apply("where", MASKS[mask], expr.var("score", torch.float32), -torch.inf)
    backends = "CUDNN_ATTENTION", "FLASH_ATTENTION"
    spec = Spec(score, WIDTH**-0.5, 0.0, strategy, "auto", Settings().machine(q.device, RANKS), backends).to_text()
    layout, group = Layout.zigzag(RANKS * TOKENS, RANKS).encode(), dist.group.WORLD.group_name
    call = q, k, v, [x.to("meta") for x in known], [], None, spec, layout, layout, group, digest, None

    def both_passes():  # the ops themselves would only work out shapes for meta tensors
        out, lse, *_ = ops._forward(*call)
        ops._backward(*call, grad, out, lse, None, [])

    try:
        with as_on_an_h100():
            yield both_passes, ops._start(call, False).plan
    finally:
        dist.destroy_process_group()


def count(mask, strategy, rank):
    """The counts, and the plan."""
    counts = Counts()

    def attention_call():
        counts.attention_calls += 1

    def pack(tensors, payload):
        counts.note_kernel(2 * _payload_bytes(payload))  # at most

    def combine(targets, pieces, payloads, merges):
        tensors = [*targets, *(x for piece in pieces for x in piece.tensors)]
        counts.note_kernel(*(x.nbytes for x in tensors), *map(_payload_bytes, payloads))

    kernels = {name: _Launches(name, attention_call) for name in ("forward_kernel", "dq_kernel", "dkdv_kernel")}
    with (
        layer(mask, strategy, rank) as (both_passes, plan),
        mock.patch.multiple(fused_copies, pack=pack, combine=combine),
        mock.patch.multiple(template, **kernels),
        _Counting(counts),
    ):
        both_passes()
    return counts, plan


@contextlib.contextmanager
def _with_no_work():
    """Triton dispatches its kernels as usual. Torch's ops only allocate, since their meta kernels are slow Python."""

    def like(x, *_):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    def new_empty(x, shape, dtype=None):
        return torch.empty(shape, dtype=dtype or x.dtype, device=x.device)

    def forward(q, *_, **__):
        return like(q), torch.empty(q.shape[:3], device=q.device)

    def backward(_, q, k, v, *__, **___):
        return like(q), like(k), like(v)

    triton.runtime.driver.set_active(AbsentCard(90))
    with (
        mock.patch.multiple(cuda_ops, cudnn_attention=forward, cudnn_attention_backward=backward),
        mock.patch.multiple(torch, zeros_like=like, empty_like=like),
        mock.patch.multiple(torch.Tensor, nan_to_num=like, clone=lambda x, **_: x.new_empty(x.shape)),
        mock.patch.multiple(torch.Tensor, contiguous=lambda x: x, new_empty=new_empty),
    ):
        yield


def python_seconds(mask, strategy, rank):
    with layer(mask, strategy, rank) as (both_passes, _), _with_no_work():
        return statistics.median(timeit.repeat(both_passes, number=1, repeat=300))


def launches(_, lengths):
    names = "attention calls", "other kernels", "collectives", "bytes moved", "in the cost model", "Python"
    table = Table("counts", "mask", "strategy", *names)
    for mask, strategy in CASES:
        everyone, plans = zip(*(count(mask, strategy, rank) for rank in range(RANKS)))
        *numbers, moved = map(max, zip(*map(dataclasses.astuple, everyone)))
        cost, python = plans[0].cost, python_seconds(mask, strategy, RANKS // 2)
        name = cost.schedule.strategy + ", balanced" * cost.schedule.balanced
        sizes = (f"{x / 1e9:.2f} GB" for x in (moved, cost.copied_bytes.max()))
        table.row(mask, name, *numbers, *sizes, f"{1e3 * python:.2f} ms")
    table.finish()


if __name__ == "__main__":
    harness.main(__doc__, {"counts": (launches, [])}, distributed=False)
