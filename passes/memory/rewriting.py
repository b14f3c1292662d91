"""Carries out a schedule on the joint graph."""

from torch.fx import Node

from cp_compile import ops
from cp_compile.passes.builder import Builder
from cp_compile.passes.memory.schedule import Move, Schedule, Tiled, Transfer
from cp_compile.passes.memory.stretches import Stretches
from cp_compile.passes.memory.tiles import TileGraph
from cp_compile.passes.nodes import aten, save


class Rewriting:
    """Each step in turn goes to the graph's end. The nodes that are no steps are then erased."""

    def __init__(self, stretches: Stretches, fuses: bool) -> None:
        self._stretches, self._fuses, self._build = stretches, fuses, Builder(stretches.graph)
        self._output = stretches.graph.output_node()
        self._latest: dict[Node, Node] = {}
        #: For each offloaded value, the host's copy and then the token of its arrival.
        self._offloaded: dict[Node, list[Node]] = {}

    def run(self, schedule: Schedule) -> None:
        graph, output, forward = self._stretches.graph, self._output, self._stretches.forward
        old = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
        self._pass(schedule.forward, is_forward=True)
        self._redirect(output, [x for x in output.all_input_nodes if x in forward])
        returned = set(output.all_input_nodes) - set(old)
        self._pass(schedule.backward, is_forward=False)
        self._redirect(output, [x for x in output.all_input_nodes if x not in forward and x not in returned])
        kept = {step for step in (*schedule.forward, *schedule.backward) if isinstance(step, Node)}
        for node in reversed(old):
            if node not in kept:
                graph.erase_node(node)
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            output.prepend(node)  # where the partitioner looks for them

    def _pass(self, steps: list[Node | Tiled | Transfer], is_forward: bool) -> None:
        for step in steps:
            if isinstance(step, Node):
                self._redirect(step, step.all_input_nodes)
                self._output.prepend(step)
            elif isinstance(step, Tiled):
                self._tiled(step, is_forward)
            else:
                self._transfer(step)

    def _redirect(self, reader: Node, operands: list[Node]) -> None:
        with self._build.before(self._output, reader):
            for x in operands:
                reader.replace_input_with(x, self._fetch(x))

    def _fetch(self, node: Node) -> Node:
        """The latest copy of a value. A view of one that is not the first is made again."""
        base = self._stretches.base(node)
        if node is base:
            return self._latest.get(node, node)
        source, *rest = node.args
        return self._build(node.target, self._fetch(source), *rest, **node.kwargs)

    def _tiled(self, step: Tiled, is_forward: bool) -> None:
        with self._build.before(self._output, step.exits[-1]) as build:
            subgraph = TileGraph(self._stretches.sharding, step.tokens, step.nodes, build, self._fetch)
            node, results = subgraph.call(step.exits, step.rows, step.size, self._fuses)
        self._latest.update(zip(step.exits, results))
        if is_forward:
            save(node)

    def _transfer(self, step: Transfer) -> None:
        move, node = step
        with self._build.before(self._output, node) as build:
            if move is Move.START_OFFLOAD:
                self._offloaded[node] = [build.item(build(ops.start_offload, self._fetch(node), None), 0)]
            elif move is Move.FINISH_OFFLOAD:
                (host,) = self._offloaded[node]
                self._offloaded[node].append(build.item(build(ops.finish_offload, self._fetch(node), host, None), 0))
            elif move is Move.START_RELOAD:
                self._latest[node] = build.item(build(ops.start_reload, *self._offloaded[node], None), 0)
            else:
                self._latest[node] = build.item(build(ops.finish_reload, self._latest[node], None), 0)
