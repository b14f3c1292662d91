"""Convolutions, and their transposes. Along the sequence they exchange a halo."""

from typing import Any

from torch.fx import Node

from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import REPLICATED, SUM
from cp_compile.ir.sizes import Size, same
from cp_compile.passes.nodes import arguments, aten, results_of, tensor_operands, value, values
from cp_compile.passes.sharding.builder import ShardBuilder
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.halos import Halo
from cp_compile.passes.sharding.rule import Offer, rule
from cp_compile.passes.sharding.rules.cuts import widened


def _by_axis(named: dict[str, Any], name: str) -> list[Size]:
    return list(values(named[name])) * ((value(named["input"]).ndim - 2) // len(named[name]))


def _halo(named: dict[str, Any], result: Node, shard: Shard, is_result: bool, sharding: Sharding) -> Halo | None:
    """`shard` is of the convolution's input or result. A transposed one's input is the halo's `outputs`."""
    stride, padding, dilation = (_by_axis(named, x)[shard.dim - 2] for x in ("stride", "padding", "dilation"))
    length = value(named["input"] if is_result else result).shape[shard.dim]
    layout = _counterpart(shard.layout, length, stride, sharding)
    if not shard.is_plain or layout is None:
        return None
    other = Shard(shard.dim, layout)
    inputs, outputs = (other, shard) if is_result != named["transposed"] else (shard, other)
    if sharding.has_empty_shard(outputs.layout):
        return None
    reach = dilation * (int(value(named["weight"]).shape[shard.dim]) - 1)
    return Halo(inputs, outputs, int(stride), int(reach // stride), padding)


def _counterpart(layout: Layout, length: Size, stride: int, sharding: Sharding) -> Layout | None:
    """A layout for the other side of the convolution, such that few tokens change rank."""
    known = next((x for x in (layout, *sharding.layouts) if same(x.length, length)), None)
    if known or stride > 1:
        return known or sharding.spread(length)
    return widened(layout, 0, length, sharding) if length > layout.length else layout.cut(0, length)


def _local(build: ShardBuilder, node: Node, dim: int, **tensors: Node | None) -> Node:
    """The op on fetched runs, which need no padding along `dim`."""
    named = arguments(node)
    for name in ("padding", "output_padding"):
        named[name] = [0 if axis == dim - 2 else width for axis, width in enumerate(_by_axis(named, name))]
    return build(node.target, *(named | tensors).values())


@rule(aten.convolution, is_costly=True)
def _convolution(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard = arguments(node), offer.shard
    weights = [REPLICATED] * (len(tensor_operands(node)) - 1)
    if offer.slot != 0 or shard.dim == 1:
        return None
    if shard.dim == 0:
        return OpStrategy([shard, *weights], [shard])
    halo = _halo(named, node, shard, offer.is_result, sharding)
    if halo is None:
        return None

    def emit(build: ShardBuilder, operands: list[Node]) -> Node:
        tensors = dict(zip(("input", "weight", "bias"), (halo.fetch(build, operands[0]), *operands[1:])))
        return halo.drop_joints(build, _local(build, node, shard.dim, **tensors))

    def emit_transposed(build: ShardBuilder, operands: list[Node]) -> Node:
        x, weight, *bias = operands
        spread = _local(build, node, shard.dim, input=halo.add_joints(build, x), weight=weight, bias=None)
        missing = halo.fetched_length(build.group.rank) - value(spread).shape[shard.dim]
        result = halo.send_back(build, build.pad(spread, shard.dim, 0, missing))
        shape = [value(node).shape[1]] + [1] * (value(node).ndim - 2)
        return build(aten.add.Tensor, result, build.reshape(bias[0], shape)) if bias else result

    if named["transposed"]:
        return OpStrategy([halo.outputs, *weights], [halo.inputs], emit_transposed, communicates=True)
    return OpStrategy([halo.inputs, *weights], [halo.outputs], emit, communicates=True)


@rule(aten.convolution_backward, is_costly=True)
def _convolution_backward(node: Node, offer: Offer, sharding: Sharding) -> OpStrategy | None:
    named, shard, dim = arguments(node), offer.shard, offer.shard.dim
    if offer.slot > (0 if offer.is_result else 1) or dim == 1:
        return None
    if dim == 0:
        return OpStrategy([shard, shard, None], [shard, SUM, SUM])
    halo = _halo(named, named["grad_output"], shard, offer.slot == 0 and not offer.is_result, sharding)
    if halo is None:
        return None

    def gradients(build: ShardBuilder, grad: Node, x: Node, weight: Node) -> list[Any]:
        local = _local(build, node, dim, grad_output=grad, input=x, weight=weight)
        return [None if fake is None else build.item(local, i) for i, fake in enumerate(results_of(node))]

    def emit(build: ShardBuilder, operands: list[Node]) -> list[Node | None]:
        grad, x, weight = operands
        of_input, *others = gradients(build, halo.add_joints(build, grad), halo.fetch(build, x), weight)
        return [None if of_input is None else halo.send_back(build, of_input), *others]

    def emit_transposed(build: ShardBuilder, operands: list[Node]) -> list[Node | None]:
        grad, x, weight = operands
        x = halo.add_joints(build, x)
        reach = _by_axis(named, "dilation")[dim - 2] * (value(weight).shape[dim] - 1)
        reached = (value(x).shape[dim] - 1) * halo.stride + reach + 1
        fetched = build(aten.slice.Tensor, halo.fetch(build, grad), dim, 0, reached)
        of_input, of_weight, of_bias = gradients(build, fetched, x, weight)
        if of_bias is not None:  # the halos would count twice
            of_bias = build(aten.sum.dim_IntList, grad, [0, *range(2, value(grad).ndim)])
        return [None if of_input is None else halo.drop_joints(build, of_input), of_weight, of_bias]

    if named["transposed"]:
        operands = [halo.inputs, halo.outputs, None]
        return OpStrategy(operands, [halo.outputs, SUM, SUM], emit_transposed, communicates=True)
    return OpStrategy([halo.outputs, halo.inputs, None], [halo.inputs, SUM, SUM], emit, communicates=True)
