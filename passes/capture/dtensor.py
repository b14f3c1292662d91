"""SDPA on DTensors, as under tensor parallelism: each rank attends with its own heads or samples."""

import dataclasses

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.fx import Node

from cp_compile.compat.distributed import mesh_of
from cp_compile.compat.tensors import is_torch_function
from cp_compile.ir.sizes import same
from cp_compile.passes.capture import sdpa
from cp_compile.passes.capture.site import Site
from cp_compile.passes.nodes import arguments, aten, name_of, value


def capture(site: Site) -> bool:
    node, build = site.node, site.build
    result = value(node)
    is_sdpa = name_of(node) == "scaled_dot_product_attention" and is_torch_function(node.target)
    if not (is_sdpa and isinstance(result, DTensor)):
        return False
    named, mesh = arguments(node, aten.scaled_dot_product_attention.default), mesh_of(result)
    names = [name for name in ("query", "key", "value", "attn_mask") if named[name] is not None]
    fakes = [value(named[name]) for name in names]
    if not all(isinstance(x, DTensor) and mesh_of(x) == mesh for x in fakes):
        return False

    # Keep the query's division of the leading dimensions where it is even. Gather anything else.
    placements: list[Placement] = []
    parts, part = [1] * result.ndim, 0
    for placement, ranks, me in zip(fakes[0].placements, mesh.shape, mesh.get_coordinate() or ()):
        dim = placement.dim if type(placement) is Shard else result.ndim
        is_kept = dim < result.ndim - 2 and all(
            x.ndim == result.ndim and x.shape[dim] % (parts[dim] * ranks) == 0 for x in fakes[:3]
        )
        placements.append(placement if is_kept else Replicate())
        if is_kept:
            parts[dim], part = parts[dim] * ranks, part * ranks + me

    def local(x: Node) -> Node:
        """A mask that broadcasts over a divided dimension stays replicated, and gets a part of its gradient."""
        shift, wanted, gradient = result.ndim - value(x).ndim, [], []
        for placement in placements:
            is_shard = isinstance(placement, Shard)
            dim = placement.dim - shift if isinstance(placement, Shard) else -1
            is_divided = dim >= 0 and not same(value(x).shape[dim], 1)
            wanted.append(Shard(dim) if is_divided else Replicate())
            gradient.append(Partial() if is_shard and not is_divided else wanted[-1])

        def to_local(x: DTensor) -> torch.Tensor:
            return x.redistribute(placements=wanted).to_local(grad_placements=gradient)

        return build(to_local, x)

    def from_local(x: torch.Tensor) -> DTensor:
        return DTensor.from_local(x, mesh, placements).redistribute(placements=result.placements)

    plain = build(F.scaled_dot_product_attention, **named | {name: local(named[name]) for name in names})
    node.replace_all_uses_with(build(from_local, plain))
    with build.before(plain):
        sdpa.capture(dataclasses.replace(site, node=plain, part=part))
    node.graph.erase_node(node)
    return True
