"""Keeps the backward pass from recomputing a value out of an input that the forward pass has overwritten."""

from torch.fx import Graph

from cp_compile.passes.job import Job
from cp_compile.passes.nodes import aten, forward_pass, is_tensor, save, view_source


def save_before_writes(graph: Graph, job: Job) -> None:
    overwritten = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for node in forward_pass(graph) if overwritten else ():
        reads_one = any(is_tensor(x) and view_source(x) in overwritten for x in node.all_input_nodes)
        if reads_one and view_source(node) is node and node.target is not aten.copy_.default:
            save(node)
