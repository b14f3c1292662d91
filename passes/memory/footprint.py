"""Counts the buffers that one rank holds at each step of a schedule. It reads global values only."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import Node

from cp_compile import ops
from cp_compile.attention.ops import attention_backward
from cp_compile.comm.collectives import reduced_dtype
from cp_compile.compat.aot import tangents
from cp_compile.ir.footprint import STRETCH, Footprint
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import Partial, Placement
from cp_compile.ir.sizes import as_sympy, nominal
from cp_compile.ops.chunked import chunk_size
from cp_compile.passes.attention_calls import ATTENTION
from cp_compile.passes.memory.buffers import Buffer, Buffers
from cp_compile.passes.memory.logits import FILLS, REDUCTIONS, is_pointwise
from cp_compile.passes.memory.schedule import Move, Schedule, Step, Tiled, Transfer
from cp_compile.passes.memory.stretches import Stretches
from cp_compile.passes.memory.workspace import attention_workspace
from cp_compile.passes.nodes import arguments, aten, is_tensor, packet, prims, value, view_source
from cp_compile.passes.sharding.decisions import producer_of
from cp_compile.passes.sharding.rules import rule_for

#: The key under which a node that runs a subgraph notes the bytes that each row of a chunk takes.
ROW_BYTES = "cp_compile_row_bytes"
_ALIASES = (ops.to_local, ops.probe)
_FUSED_REDUCTIONS = (*REDUCTIONS, aten.mean, aten.var_mean, aten.any)
#: Ops that Inductor computes within their readers, apart from the pointwise ones.
_INLINED = {*FILLS, aten.cat, aten.clone, aten.slice_scatter, aten.select_scatter, aten.constant_pad_nd, aten.gather}
_INLINED |= {aten.embedding, aten.index, aten._unsafe_index, aten.scalar_tensor, aten.copy, prims.iota}
_INLINED |= {aten.scatter, ops.uniform.overloadpacket}


class Sizes:
    """In bytes, on the rank that has the most."""

    def __init__(self, stretches: Stretches, ranks: int) -> None:
        self._sharding, self.ranks = stretches.sharding, ranks
        self._share = functools.cache(self._largest_share)
        self.of = functools.cache(self._held)

    def _largest_share(self, layout: Layout) -> sympy.Rational:
        most = max(nominal(layout.size(rank)) for rank in range(self._sharding.group.size))
        return sympy.Rational(most, max(1, nominal(layout.length))) if self.ranks > 1 else sympy.Integer(1)

    def _held(self, node: Node) -> sympy.Expr:
        return self.placed(node, self._sharding.placement(node))

    def placed(self, node: Node, placement: Placement) -> sympy.Expr:
        fake = value(node)
        if not isinstance(fake, Tensor):
            return sympy.Integer(0)
        whole = sympy.Mul(fake.element_size(), *map(as_sympy, fake.shape))
        if isinstance(placement, Shard):
            return whole * self._share(placement.layout) * STRETCH
        is_by_token = not fake.is_floating_point() or isinstance(self._sharding.placement(node), Shard)
        return whole * STRETCH if is_by_token and self._sharding.sequences_in(fake) else whole

    def share_of_tile(self, step: Tiled) -> sympy.Expr:
        tokens = as_sympy(step.tokens.length) * self._share(step.tokens) * STRETCH
        return sympy.Min(1, as_sympy(step.size) / tokens, evaluate=False)


def footprint(schedule: Schedule, stretches: Stretches, sizes: Sizes, is_tiled: bool, fuses: bool) -> Footprint:
    return _Simulation(stretches, sizes, is_tiled, fuses).run(schedule)


class _Simulation:
    def __init__(self, stretches: Stretches, sizes: Sizes, is_tiled: bool, fuses: bool) -> None:
        self._stretches, self._sharding, self._sizes = stretches, stretches.sharding, sizes
        self._is_tiled, self._fuses = is_tiled, fuses
        self._buffers = Buffers()
        self._latest: dict[Node, Buffer] = {}
        #: The sharded inputs, which were there before and which the graph may be the last to hold.
        self._inputs: list[Buffer] = []
        self._host: list[sympy.Expr] = []
        #: The sizes of the gradients that are yet to be summed over the ranks.
        self._sums: list[sympy.Expr] = []

    def run(self, schedule: Schedule) -> Footprint:
        stretches = self._stretches
        outputs = stretches.graph.output_node().all_input_nodes
        self._pass(schedule.forward)
        returned = self._read(x for x in outputs if x in stretches.forward)
        self._buffers.now = self._buffers.backward_start = self._buffers.now + 1
        for node in tangents(stretches.graph):  # a dry run has no markers for them
            wanted = (x for user in node.users for x in self._sharding.operand_placements(user) if x[0] is node)
            if shard := next((placement for _, placement in wanted if isinstance(placement, Shard)), None):
                self._input(node, shard)
        self._pass(schedule.backward)
        self._read(x for x in outputs if x not in stretches.forward)
        self._send_sums(copies=2)
        for buffer in returned:
            buffer.last = self._buffers.now
        return self._count(returned)

    def _pass(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Node):
                self._node(step)
            elif isinstance(step, Tiled):
                self._tiled(step)
            else:
                self._transfer(step)

    def _find(self, nodes: Iterable[Node]) -> list[Buffer]:
        bases = (node if node in self._latest else self._stretches.base(node) for node in nodes)
        return list(dict.fromkeys(self._latest[node] for node in bases if node in self._latest))

    def _read(self, nodes: Iterable[Node]) -> list[Buffer]:
        self._buffers.read(found := self._find(nodes))
        return found

    def _node(self, node: Node) -> None:
        is_item = node.target is operator.getitem
        # Replicated zeros are what an op such as an embedding's backward adds to, in place.
        is_base = packet(node) is aten.full and not isinstance(self._sharding.placement(node), Shard)
        if is_base or isinstance(value(node), torch.SymInt):
            return
        if getattr(producer_of(node)[0].target, "is_view", False) or node.target in _ALIASES:
            self._latest |= dict(zip([node], self._find(node.args[:1])))
        elif node.target is ops.from_local:
            self._input(node, self._sharding.placement(node))
        elif self._fuses and (is_pointwise(node) or packet(node) in _INLINED):
            sources = self._find(node.all_input_nodes)
            self._latest[node] = self._buffers.new(self._sizes.of(node), self._is_gradient(node), sources)
        elif self._fuses and packet(node) in _FUSED_REDUCTIONS:
            self._buffers.read_fused(self._find(node.all_input_nodes), self._buffers.now)
            self._results(node)
        elif rule_for(node).reads_values and not is_item:
            self._kernel(node)

    def _input(self, node: Node, shard: Placement) -> None:
        """A shard that comes from outside, ahead of its pass."""
        self._latest[node] = buffer = self._buffers.new(self._sizes.placed(node, shard))
        buffer.is_input = True
        if self._buffers.backward_start:
            buffer.first = self._buffers.backward_start
        else:
            self._inputs.append(buffer)

    def _kernel(self, node: Node) -> None:
        self._buffers.now += 1
        self._read(node.all_input_nodes)
        self._buffers.new(self._workspace(node))
        self._results(node)
        self._buffers.now += 1
        if node.target is attention_backward:
            self._send_sums(copies=1)

    def _results(self, node: Node) -> None:
        for result in filter(is_tensor, [node, *(user for user in node.users if user.target is operator.getitem)]):
            self._result(result, self._is_gradient(node))

    def _is_gradient(self, node: Node) -> bool:
        """Whether it only finishes the gradients of parameters."""
        is_sharded, operands = isinstance(self._sharding.placement(node), Shard), self._find(node.all_input_nodes)
        return not is_sharded and bool(operands) and all(x.is_gradient for x in operands)

    def _result(self, node: Node, is_gradient: bool = False) -> None:
        is_sum = isinstance(self._sharding.placement(node), Partial)
        is_for_backward = is_sum and not self._stretches.forward.issuperset(node.users)
        self._latest[node] = self._buffers.new(self._sizes.of(node), is_gradient or is_for_backward)
        self._sums += [self._sizes.of(node)] if is_for_backward and self._sizes.ranks > 1 else []

    def _send_sums(self, copies: int) -> None:
        """The gradients so far are copied into a message, and out of it again."""
        self._buffers.new(copies * sympy.Add(*self._sums), is_gradient=True)
        self._sums.clear()

    def _workspace(self, node: Node) -> sympy.Expr:
        """What the op holds while it runs, with the operands that arrive in another placement."""
        sharding, sizes = self._sharding, self._sizes
        moved = [(x, wanted) for x, wanted in sharding.operand_placements(node) if wanted != sharding.placement(x)]
        total = sympy.Add(*(sizes.placed(x, wanted) for x, wanted in moved if sharding.is_anchored(x)))
        if node.target in ATTENTION:
            q, k, v = (sizes.placed(*each) for each in sharding.operand_placements(node)[:3])
            is_folded = any(x.dim < 2 for _, x in sharding.operand_placements(node)[:1] if isinstance(x, Shard))
            ranks, is_tiled = (1, False) if is_folded else (sizes.ranks, self._is_tiled)
            return total + attention_workspace(node, q, k + v, ranks, is_tiled)
        if node.target is ops.by_rows:
            named = arguments(node)
            rows, most = chunk_size(value(named["rows"][0]).device, named["fewest"], None), value(named["most"])
            rows = rows if most is None else sympy.Min(rows, as_sympy(most), evaluate=False)
            copies = 2 * sympy.Add(*map(sizes.of, named["rows"])) if named["triggers"] else 0
            return total + rows * node.meta[ROW_BYTES] + copies
        return total

    def _tiled(self, step: Tiled) -> None:
        self._buffers.now += 1
        self._read(step.operands)
        products = [node for node in step.nodes if rule_for(node).is_costly or rule_for(node).needs_entries]
        stored = {view_source(x) for node in products for x in (node, *node.all_input_nodes)} & set(step.nodes)
        by_token = [x for x in {*stored, *step.exits} if isinstance(self._sharding.placement(x), Shard)]
        self._buffers.new(sympy.Add(*map(self._sizes.of, by_token)) * self._sizes.share_of_tile(step))
        for node in step.exits:
            self._result(node)
            if node not in by_token and (wide := reduced_dtype(value(node).dtype)) != value(node).dtype:
                self._buffers.new(self._sizes.of(node) * wide.itemsize / value(node).element_size(), is_gradient=True)
        self._buffers.now += 1

    def _transfer(self, step: Transfer) -> None:
        size = self._sizes.of(step.node)
        self._buffers.now += 1
        if step.move is not Move.START_RELOAD:
            self._read([step.node])
        if step.move is Move.START_OFFLOAD:
            self._host.append(size)
        elif step.move is not Move.FINISH_OFFLOAD:
            self._latest[step.node] = self._buffers.new(size)
        self._buffers.now += 1

    def _count(self, returned: Sequence[Buffer]) -> Footprint:
        stored = self._buffers.stored()
        columns = {size: number for number, size in enumerate({*(x.size for x in stored), *self._host})}
        changes = np.zeros((2, self._buffers.now + 2, len(columns)), np.int64)
        for x in stored:
            changes[int(x.is_gradient), x.first, columns[x.size]] += x not in self._inputs
            changes[int(x.is_gradient), x.last + 1, columns[x.size]] -= 1
        live = changes.cumsum(1)

        def counted(sizes: Iterable[sympy.Expr]) -> np.ndarray:
            counts = collections.Counter(sizes)
            return np.array([counts[size] for size in columns], np.int64)

        kept = counted(x.size for x in stored if x.first < self._buffers.backward_start <= x.last and not x.is_gradient)
        kept -= counted(x.size for x in self._inputs)
        moments = np.unique(np.concatenate(live, 1), axis=0)
        outputs = counted(x.size for x in returned if x not in self._inputs)
        activations, gradients = np.split(moments, 2, 1)
        return Footprint(list(columns), activations, gradients, kept, outputs, counted(self._host))
