"""Attention beside PyTorch's context parallelism.

torchrun --standalone --nproc-per-node 2 benchmarks/attention.py
"""

import functools

import harness
import peers
import torch
import torch.nn.functional as F
from harness import Table, race, seconds

import cp_compile
from cp_compile.kernels import aten, cpu_race, matmul


def program(mask):
    def attention(q, k, v, document):
        if mask in ("causal", "none"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=mask == "causal", enable_gqa=True)
        index = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(
            q, k, v, harness.visible(mask, index[:, None], index, document), enable_gqa=True
        )

    return attention


def step(attention, q, k, v, upstream):
    out = attention(q, k, v)
    return out, *torch.autograd.grad(out, (q, k, v), upstream)


def local(tensors):
    return [x.local if isinstance(x, cp_compile.ShardedTensor) else x for x in tensors]


class Case:
    """The same tensors: whole, sharded, and this rank's parts."""

    def __init__(self, mask, length, device, dtype=None, heads=2, kv_heads=2, width=64):
        torch.compiler.reset()
        dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        self.program, self.document = program(mask), harness.documents(length, length // 16).to(device)
        self.visible = functools.partial(harness.visible, mask, document=self.document)
        shapes = [(1, count, length, width) for count in (heads, kv_heads, kv_heads, heads)]
        self.whole = [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]
        self.sharded = [cp_compile.shard(x.detach(), 2).requires_grad_() for x in self.whole]
        self.local = [x.local.detach().requires_grad_() for x in self.sharded]

    def compiled(self, **options):
        compiled = torch.compile(self.program, backend="cp", dynamic=False, options={"strict": True} | options)
        return functools.partial(compiled, document=self.document)

    def ours(self, **options):
        attention = self.compiled(**options)
        return lambda: local(step(attention, *self.sharded))

    def exact(self):
        """This rank's part of the first head's results, in float64."""
        inputs = [x.detach()[:, :1].double().requires_grad_() for x in self.whole]
        attention = functools.partial(self.program, document=self.document)
        return [x[:, :, self.sharded[0].positions] for x in step(attention, *inputs)]


def causal(device, lengths):
    table = Table("causal", "dtype", "tokens", "PyTorch's ring", "ours", "speed-up", "ring's error", "our error")
    for dtype in (torch.bfloat16,) if device.type == "cuda" else (torch.float32, torch.bfloat16):
        for length in lengths:
            case, errors, name = Case("causal", length, device, dtype), {}, str(dtype).removeprefix("torch.")

            def check(results, case=case, errors=errors):
                exact = case.exact()
                errors |= {who: harness.error([x[:, :1] for x in each], exact) for who, each in results.items()}
                assert errors["ours"] <= 2 * errors["ring"], errors
                harness.assert_same(results["ours"], results["ring"])

            ours = case.ours()
            ours()
            times = race({"ring": functools.partial(step, peers.Ring.apply, *case.local), "ours": ours}, check, True)
            ratio = times["ring"] / times["ours"]
            table.row(
                name, length, *map(seconds, times.values()), f"{ratio:.2f}x", *map("{:.1e}".format, errors.values())
            )
            table.point(name, length, ratio)
    table.finish("speed-up over PyTorch's ring")


def cpu_kernels(device, widths):
    """The rates behind ``kernel="auto"``, on dense tiles. The last is that of a product with no softmax."""
    if device.type != "cpu":
        return
    table = Table("cpu-kernels", "head width", "ATen's flash op", "tiles on MKL", "tiles on oneDNN", "oneDNN alone")
    rows, columns = 4096, 2560
    for width in widths:
        kernels = aten, matmul, cpu_race.onednn_tiles
        times = [cpu_race.trial(kernel, torch.float32, width, rows, columns) for kernel in kernels]
        times.append(cpu_race.products(width, rows, columns))
        table.row(width, *(f"{14 * rows * columns * width / x / 1e9:.0f}" for x in times))
    table.finish()


def _agree(results):
    first, *others = results.values()
    for other in others:
        harness.assert_same(other, first)


def masks(device, lengths):
    table = Table("masks", "mask", "tokens", "masked SDPA", "ours", "speed-up", "flex, forward", "ours", "speed-up")
    for mask in ("window", "documents"):
        for length in lengths:
            case, cells = Case(mask, length, device), []
            masked, flex = (peer(case.visible, length, device) for peer in (peers.masked, peers.flex))
            training = race({"theirs": functools.partial(step, masked, *case.local), "ours": case.ours()}, _agree)
            with torch.no_grad():
                ours = functools.partial(case.compiled(), *case.sharded[:3])
                theirs = functools.partial(flex, *(x.detach() for x in case.local[:3]))
                inference = race({"theirs": lambda f=theirs: [f()], "ours": lambda f=ours: local([f()])}, _agree)
            for times in (training, inference):
                cells += [*map(seconds, times.values()), f"{times['theirs'] / times['ours']:.2f}x"]
            table.row(mask, length, *cells)
    table.finish()


def strategies(device, lengths):
    names = ["ring", "all_gather", "all_to_all", "auto"]
    table = Table("strategies", "mask", "tokens", "heads", *names, "auto / best")
    for mask, (heads, kv_heads) in zip(("none", "causal", "window", "documents"), ((3, 3), (8, 1), (8, 8), (8, 2))):
        for length in lengths:
            case = Case(mask, length, device, None, heads, kv_heads)
            times = race({name: case.ours(strategy=name) for name in names}, _agree)
            ratio = times["auto"] / min(times[name] for name in names[:-1])
            table.row(mask, length, f"{heads}/{kv_heads}", *map(seconds, times.values()), f"{ratio:.2f}")
    table.finish()


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "causal": (causal, [1000, 4096, 12000, 32768]),
            "cpu-kernels": (cpu_kernels, [64, 128]),
            "masks": (masks, [3000, 16384]),
            "strategies": (strategies, [2600]),
        },
    )
