"""The sums of gradients over the ranks: left to a later average, or hidden behind the rest of the backward pass."""

from collections.abc import Collection

from torch.fx import Graph, Node

from cp_compile import ops
from cp_compile.attention import ops as attention_ops
from cp_compile.compat.aot import gradient_owners, tangents
from cp_compile.passes.builder import Builder
from cp_compile.passes.job import Job
from cp_compile.passes.linearity import ADDITIVE, is_affine
from cp_compile.passes.nodes import aten, downstream, packet, value


def _backward_sums(graph: Graph, backward: Collection[Node]) -> list[Node]:
    sums = graph.find_nodes(op="call_function", target=ops.all_reduce)
    return [node for node in sums if node in backward and node.args[1] == "sum"]


def defer_sums(graph: Graph, job: Job) -> None:
    """Where a gradient will be averaged over the ranks, P times a rank's share can stand for a sum."""
    inputs, ranks = job.convention.averaged, job.group.size
    output, backward = graph.output_node(), downstream(graph, tangents(graph))
    exact = {x for x, of in zip(output.args[0], gradient_owners(graph)) if of not in inputs}
    for node in reversed(graph.nodes):
        if node is not output and (node in exact or not is_affine(node, backward)):
            exact.update(node.all_input_nodes)
    build = Builder(graph)
    for node in _backward_sums(graph, backward):
        if node not in exact and value(node)[0].is_floating_point():
            (result,) = node.users
            with build.before(node):
                result.replace_all_uses_with(build.contiguous(build(aten.mul.Tensor, node.args[0][0], ranks)))
    graph.eliminate_dead_code()


def sink_readers(graph: Graph, job: Job) -> None:
    """Move what only finishes a summed gradient to the end, so that nothing waits for the sum before it must."""
    output = graph.output_node()
    sums = _backward_sums(graph, downstream(graph, tangents(graph)))
    movable, late = {result for node in sums for result in node.users}, {output}
    for node in graph.nodes:  # no activation is kept alive for it
        if packet(node) in ADDITIVE and node.all_input_nodes and movable.issuperset(node.all_input_nodes):
            movable.add(node)
    for node in reversed(graph.nodes):
        if node in movable and late.issuperset(node.users):
            late.add(node)
    for node in [node for node in graph.nodes if node in late and node is not output]:
        output.prepend(node)


def overlap_sums(graph: Graph, job: Job) -> None:
    """Split each backward sum in two, so that it travels behind the matrix products between two attention calls.

    A GPU runs one collective at a time, so a sum in flight would hold up attention's own exchanges.
    """
    place = {node: number for number, node in enumerate(graph.nodes)}
    layers = [node for node in graph.nodes if node.target is attention_ops.attention_backward]
    openings = {layer: layer.next for layer in layers}
    for number, node in enumerate(_backward_sums(graph, downstream(graph, tangents(graph)))):
        ahead = [layer for layer in layers if place[layer] > place[node]]
        readers = [reader for result in node.users for reader in result.users]
        deadline = min([*readers, *ahead[1:2]], key=place.__getitem__)
        if not ahead or place[deadline] <= place[ahead[0]]:
            continue
        tensors, _, group, _ = node.args
        with Builder(graph).before(openings[ahead[0]], node) as early:
            flat = early.item(early(ops.start_sum, tensors, number, group, None), 0)
        fakes = value(node)[:-1]
        with Builder(graph).before(deadline, node) as late:
            totals = late(ops.finish_sum, flat, number, [x.numel() for x in fakes], fakes[0].dtype, group, None)
            for result in list(node.users):
                total = late.reshape(late.item(totals, result.args[1]), value(result).shape)
                result.replace_all_uses_with(total)
    graph.eliminate_dead_code()
