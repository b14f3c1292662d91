"""AOTAutograd: the joint graph of forward and backward, and its min-cut partitioner."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["aot_autograd", "make_boxed_func", "min_cut_rematerialization_partition"]


def tangents(graph: Graph) -> list[Node]:
    """The upstream gradients."""
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def gradient_owners(joint: torch.fx.Graph) -> list[int | None]:
    """For each output of a joint graph, the number of the Dynamo input whose gradient it is."""

    def owner(description: Any) -> int | None:
        while hasattr(description, "base"):
            description = description.base
        return getattr(getattr(description, "grad_of", None), "idx", None)

    return list(map(owner, joint.output_node().meta["desc"]))


def partitioner_settings() -> dict[str, Any]:
    """Those that decide what the backward pass computes again."""
    settings = torch._functorch.config.get_config_copy()
    return {name: x for name, x in settings.items() if "recomput" in name or name == "activation_memory_budget"}


def ignoring_checkpoints_without_backward() -> Any:
    """On a graph with no backward pass, torch's pass for checkpoints refuses one that holds dropout."""
    return torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)


def recomputing_cheap_values() -> Any:
    """Have the partitioner redo pointwise work for the backward pass even where a product reads the result."""
    return torch._functorch.config.patch(ban_recompute_materialized_backward=False)


def _forward_outputs(joint: Graph) -> int:
    return sum(x is not None and not x.is_grad() for x in joint.output_node().meta["desc"])


def saved_for_backward(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """The values that AOTAutograd's partitioner keeps from the forward pass. Inputs do not count."""
    if (count := _forward_outputs(joint)) == len(joint.output_node().meta["desc"]):
        return []
    forward, _ = min_cut_rematerialization_partition(joint.owning_module, (), num_fwd_outputs=count)
    return [node for node in forward.graph.output_node().args[0][count:] if not is_input_view(node)]


def recomputed_by_partitioner(joint: Graph, never: Collection[Node]) -> set[Node]:
    """What it would have both passes compute, given that it must not repeat `never`. It works on a copy."""
    if not tangents(joint):
        return set()
    copy, copies = Graph(), dict[Node, Node]()
    copy.output(copy.graph_copy(joint, copies)).meta.update(joint.output_node().meta)
    for old, new in copies.items():
        new.meta["original"] = old
        if old in never or (old.target is operator.getitem and old.args[0] in never):
            new.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    module, count = GraphModule(joint.owning_module, copy), _forward_outputs(joint)
    passes = min_cut_rematerialization_partition(module, (), compiler="inductor", num_fwd_outputs=count)
    forward, backward = ({x.meta.get("original") for x in each.graph.nodes if x.op != "placeholder"} for each in passes)
    return (forward & backward) - {None}


def is_input_view(node: Any) -> bool:
    return node.op == "placeholder" or (getattr(node.target, "is_view", False) and is_input_view(node.args[0]))


def input_number(placeholder: Node) -> int | None:
    """Which of Dynamo's inputs a placeholder of the joint graph is, if it is one."""
    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None
