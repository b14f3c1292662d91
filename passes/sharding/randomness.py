"""Makes random tensors a function of global position, so that they can be sharded like any other."""

import torch
from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.ir.sizes import Size
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import aten, save, value


def draw_seed(build: Builder, device: torch.device) -> Node:
    """Every rank draws the same one, which also keeps their generators in step."""
    return build(aten.randint.low, 0, 2**62, [], dtype=torch.int64, device=device)


def _counter(build: Builder, size: Size, device: torch.device) -> Node:
    """Hidden from Inductor, which would do the arithmetic on a plain iota in 32 bits wherever the shard fits them."""
    return build(aten.bitwise_or.Scalar, build.iota(size, device), 0)


def index_random_numbers(graph: Graph, job: Job) -> None:
    """Covers dropout. Other random ops have no rule: each rank draws the full tensor, and keeps its part."""
    build = Builder(graph)
    for node in graph.find_nodes(op="call_function", target=aten.rand.default):
        fake = value(node)
        if fake.ndim < 2:
            continue
        with build.before(node):
            seed = draw_seed(build, fake.device)
            save(seed)
            counters = [
                build.reshape(_counter(build, size, fake.device), [size] + [1] * (fake.ndim - 1 - dim))
                for dim, size in enumerate(fake.shape)
            ]
            flat = counters[0]
            for counter, size in zip(counters[1:], fake.shape[1:]):
                flat = build(aten.add.Tensor, build(aten.mul.Tensor, flat, size), counter)
            numbers = build(ops.uniform, seed, flat)
            if fake.element_size() < 4:  # rounding must not reach 1
                numbers = build(aten.clamp_max.default, numbers, 1 - torch.finfo(fake.dtype).eps / 2)
            node.replace_all_uses_with(build.cast(numbers, fake.dtype))
        graph.erase_node(node)
