"""How attention is sharded. It is where a sequence axis gets its name."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile.attention import ops as attention_ops
from cp_compile.attention.decoding import decode
from cp_compile.compat.aot import tangents
from cp_compile.ir import expr
from cp_compile.ir.layout import Layout, Shard
from cp_compile.ir.placement import SUM, Placement
from cp_compile.ir.sizes import same
from cp_compile.ir.spec import Spec
from cp_compile.passes.attention_calls import forward_of
from cp_compile.passes.builder import Builder
from cp_compile.passes.nodes import arguments, tensor_operands, value, view_source, with_operands
from cp_compile.passes.sharding.decisions import OpStrategy, Sharding
from cp_compile.passes.sharding.rule import declare

_TOKENS = 2


@dataclasses.dataclass(frozen=True)
class AttentionSharding:
    """Shared by a forward node and its backward nodes."""

    q: Shard | None
    kv: Shard | None
    rows: dict[int, Shard]  # dense operands that are sharded like the queries

    @staticmethod
    def choose(node: Node, sharding: Sharding) -> AttentionSharding | None:
        """Keep a layout that q or k already has. Otherwise shard what is long."""
        named = arguments(node)
        spec, (q_length, kv_length) = Spec.from_text(named["spec"]), (value(named[x]).shape[2] for x in "qk")
        shards = {x: shard for x in "qkv" if isinstance(shard := sharding.placement(named[x]), Shard)}
        for shard in shards.values():
            if _is_folded(shard, spec, named):
                return AttentionSharding(shard, shard, {})
        layouts: dict[str, Layout] = {x: s.layout for x, s in shards.items() if s.dim == _TOKENS and s.is_plain}
        q, kv = layouts.get("q"), layouts.get("k") or layouts.get("v")
        if same(q_length, kv_length):
            q = kv = q or kv
        if not sharding.is_long(q_length):
            q = None
        elif q is None:
            q = sharding.zigzag(q_length)
        # Keys that are replicated already stay so if they are few, or if one decoded token is all that reads them.
        few = q is not None and guard_or_false(kv_length * sharding.group.size <= q_length)
        if kv is None and sharding.is_long(kv_length) and not few and not same(q_length, 1):
            kv = q if same(q_length, kv_length) else sharding.zigzag(kv_length)
        if q is None and kv is None:
            return None
        rows = {i: Shard(dim, q) for i, dim in _dense_operands(spec, named["operands"], q_length).items()} if q else {}
        rows |= {len(named["operands"]) - 1: Shard(_TOKENS, q)} if q and spec.listed else {}
        return AttentionSharding(Shard(_TOKENS, q) if q else None, Shard(_TOKENS, kv) if kv else None, rows)

    @staticmethod
    def of(forward: OpStrategy) -> AttentionSharding:
        placements: Any = forward.operands
        q, k, _, *operands = placements
        return AttentionSharding(q, k, {i: shard for i, shard in enumerate(operands) if shard})

    def strategy(self, node: Node, sharding: Sharding) -> OpStrategy:
        named = arguments(node)
        by_name = {"k": self.kv, "v": self.kv} | dict.fromkeys(("q", "grad_out", "out", "lse", "grad_lse"), self.q)
        operands: list[Placement] = []
        for name, arg in named.items():
            if name == "operands":
                operands += [self.rows.get(i) for i in range(len(arg))]
            elif arg in tensor_operands(node):
                operands.append(by_name.get(name))
        results: list[Placement] = [self.q] * 3
        if node.target is attention_ops.attention_backward:
            results = [x or SUM for x in (self.q, self.kv, self.kv, *map(self.rows.get, named["wanted"]))]

        def emit(build: Builder, local: list[Node]) -> Node:
            args = dict(zip(named, with_operands(node, local)[0]))
            spec = Spec.from_text(named["spec"])
            if self.kv and not (self.q or spec.dropout or spec.listed or tangents(node.graph)):
                call = [args[name] for name in ("q", "k", "v", "operands", "scalars", "spec")]
                return build(decode, *call, self.kv.layout.encode(), [], sharding.group.name, None)
            if self.q and self.q.dim < _TOKENS:
                args["spec"] = dataclasses.replace(spec, folded_over=sharding.group.size, head_groups=None).to_text()
            else:
                args["q_layout"], args["kv_layout"] = (x.layout.encode() if x else [] for x in (self.q, self.kv))
                args["group"], args["spec"] = sharding.group.name, self._spec(spec).to_text()
            return build(node.target, *args.values())

        return OpStrategy(operands, [*results, None], emit)

    def _spec(self, spec: Spec) -> Spec:
        def by_row(node: expr.Expr, args: list[expr.Expr]) -> expr.Expr | None:
            if node.op == "load" and node.value in self.rows:
                return expr.rebuild(node, [expr.ROW if i is expr.Q else i for i in args])
            return None

        read = {load.value for load in expr.loads(spec.score)}  # the lists of keys are not
        moving = tuple(number for number in self.rows if number in read)
        return dataclasses.replace(spec, score=expr.rewrite(spec.score, by_row), row_operands=moving)


def _is_folded(shard: Shard, spec: Spec, named: dict[str, Node]) -> bool:
    """A sequence in the batch or the heads, as in attention within windows or over depth, needs no communication."""
    if shard.dim >= _TOKENS or not shard.is_ordered or spec.dropout or spec.listed:
        return False
    is_shared = not same(*(value(named[x]).shape[shard.dim] for x in "qk"))
    return not is_shared and "bh"[shard.dim] not in spec.score.variables


def _dense_operands(spec: Spec, operands: list[Node], q_length: object) -> dict[int, int]:
    """The query dimension of each square that the graph computes. An input is replicated already."""
    found: dict[int, int] = {}
    for number, operand in enumerate(operands):
        reads = {load.args for load in expr.loads(spec.score) if load.value == number}
        if len(reads) == 1 and view_source(operand).op != "placeholder":
            (index,) = reads
            others = frozenset().union(*(i.variables for i in index if i is not expr.Q))
            if index.count(expr.Q) == 1 and "kv" in others and "q" not in others:
                dim = index.index(expr.Q)
                found |= {number: dim} if same(value(operand).shape[dim], q_length) else {}
    return found


def _forward(node: Node, sharding: Sharding) -> OpStrategy | None:
    chosen = AttentionSharding.choose(node, sharding)
    return chosen.strategy(node, sharding) if chosen else None


def _backward(node: Node, sharding: Sharding) -> OpStrategy | None:
    forward = sharding.strategies.get(forward_of(node))
    return AttentionSharding.of(forward).strategy(node, sharding) if forward else None


declare(attention_ops.attention, seed=_forward, is_costly=True)
declare(attention_ops.attention_backward, seed=_backward, is_costly=True)
declare(decode, seed=lambda *_: None)  # its operands are replicated, but the passes must run
