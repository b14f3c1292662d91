"""Tells the ops whose strategies hold for any set of tokens, wherever those stand in the sequence."""

from torch.fx import Node

from cp_compile.ir.sizes import same
from cp_compile.passes.nodes import RESHAPES, aten, packet, tensor_operands, value
from cp_compile.passes.sharding.decisions import OpStrategy


def only_reshapes(node: Node) -> bool:
    """Whether its result has all the entries of its last operand, in their order."""
    if packet(node) not in (*RESHAPES, aten.slice, aten.slice_scatter) or node.target is aten.view.dtype:
        return False
    return same(value(node).numel(), value(tensor_operands(node)[-1]).numel())


def ignores_positions(node: Node, strategy: OpStrategy) -> bool:
    return not strategy.communicates and (strategy.emit is None or only_reshapes(node))
