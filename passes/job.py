"""What the passes share while one Dynamo graph compiles."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from cp_compile import options
from cp_compile.comm.group import Group
from cp_compile.compat.tensors import is_fake, pytree
from cp_compile.ir.convention import BoundaryShard, CallingConvention
from cp_compile.ir.footprint import Footprint, MemoryPlan
from cp_compile.ir.regions import options_at
from cp_compile.options import Settings
from cp_compile.passes.nodes import all_nodes, device_of
from cp_compile.passes.sharding.decisions import Sharding
from cp_compile.passes.sharding.fallbacks import Fallback
from cp_compile.runtime.activity import Flops


@dataclass
class Job:
    module: GraphModule
    #: The examples that AOTAutograd traces with.
    inputs: list[Any]
    settings: Settings
    group: Group
    ranks_per_node: int = 1
    #: Whether DDP or FSDP2 will average the parameters' gradients over the group.
    averages: bool = False
    #: Whether Inductor records CUDA graphs.
    replays: bool = False
    is_dry_run: bool = False
    #: If the graph is to run on a prefix tree, the signature of the keys in which its rows agree.
    prefix_keys: list[str] | None = None

    # What the passes find.
    convention: CallingConvention = field(init=False)
    sharding: Sharding = field(init=False)
    #: Whether the graph communicates: it has attention or takes a shard, and there are other ranks.
    is_parallel: bool = False
    #: Whether outputs leave as plain tensors.
    gathers_outputs: bool = False
    #: The outputs that need a gradient, and those that leave as shards.
    trained_outputs: set[int] = field(default_factory=set)
    sharded_outputs: dict[int, BoundaryShard] = field(default_factory=dict)
    #: The inputs that the graph shards, each with the dimension.
    input_axes: dict[int, int] = field(default_factory=dict)
    #: The same on all ranks that run the same program.
    program: int = 0
    flops: Flops | None = None
    fallbacks: list[Fallback] = field(default_factory=list)
    #: For each of the memory plans, and the one that is followed. A graph with no budget needs neither.
    footprints: list[Footprint] = field(default_factory=list)
    memory_plan: MemoryPlan | None = None

    def __post_init__(self) -> None:
        self.device = device_of(self.module.graph)
        #: DDP cuts a graph into pieces, and shows each the fake outputs of the last.
        self.is_piece = any(isinstance(x, Tensor) and is_fake(x) for x in self.inputs)
        self.convention = CallingConvention(len(pytree.tree_leaves(self.module.graph.output_node().args)))
        self.sharding = Sharding(self.group)

    def settings_at(self, node: Node) -> Settings:
        return dataclasses.replace(self.settings, **options_at(node))


#: Settings that a graph has one of, even if a decorator within it sets them.
_PER_GRAPH = (
    "mesh",
    "outputs",
    "chunk_logits",
    "share_prefixes",
    "compiler",
    "timeout",
    "gather_timeout",
    "memory_budget",
)


def settings_for(module: GraphModule, given: Mapping[str, Any]) -> Settings:
    found: dict[str, Any] = {}
    for node in all_nodes(module):
        for name, x in options_at(node).items():
            if name in _PER_GRAPH and found.setdefault(name, x) != x:
                raise ValueError(
                    f"cp_compile: decorators in one graph set {name} to both {found[name]!r} and {x!r}. "
                    "Give them one value."
                )
    return dataclasses.replace(options.resolve(given), **found)
