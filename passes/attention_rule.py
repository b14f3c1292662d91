"""How attention is sharded. It is where a sequence axis gets its name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cp_compile import expr
from cp_compile.attention import ops
from cp_compile.attention.spec import Spec
from cp_compile.layout import Layout, Shard
from cp_compile.passes.factors import SUM, Axes, Placement, Split
from cp_compile.passes.nodes import Builder, arguments, same, tensor_operands, value, view_source, with_operands

_TOKENS = 2


@dataclasses.dataclass(frozen=True)
class AttentionSharding:
    """Shared by a forward node and its backward nodes."""

    q: Shard | None
    kv: Shard | None
    rows: dict[int, Shard]  # dense operands that are sharded like the queries

    @staticmethod
    def choose(node: Node, placed: Callable[[Node], Placement], axes: Axes) -> AttentionSharding | None:
        """Keep a layout that q or k already has. Otherwise shard what is long."""
        named = arguments(node)
        spec, (q_length, kv_length) = Spec.from_text(named["spec"]), (value(named[x]).shape[2] for x in "qk")
        shards = {x: shard for x in "qkv" if isinstance(shard := placed(named[x]), Shard)}
        for shard in shards.values():
            # A sequence folded into the batch, as in windowed attention, needs no communication.
            if shard.dim == 0 and type(shard) is Shard and "b" not in spec.score.variables and not spec.dropout:
                return AttentionSharding(shard, shard, {})
        layouts: dict[str, Layout] = {x: s.layout for x, s in shards.items() if s.dim == _TOKENS and s.is_plain}
        q, kv = layouts.get("q"), layouts.get("k") or layouts.get("v")
        if same(q_length, kv_length):
            q = kv = q or kv
        if not axes.is_long(q_length):
            q = None
        elif q is None:
            q = axes.zigzag(q_length)
        # Keys that are whole already stay so if they are few, or if one decoded token is all that reads them.
        few = q is not None and guard_or_false(kv_length * axes.group.size <= q_length)
        if kv is None and axes.is_long(kv_length) and not few and not same(q_length, 1):
            kv = q if same(q_length, kv_length) else axes.zigzag(kv_length)
        if q is None and kv is None:
            return None
        rows = {i: Shard(dim, q) for i, dim in _dense_operands(spec, named["operands"], q_length).items()} if q else {}
        return AttentionSharding(Shard(_TOKENS, q) if q else None, Shard(_TOKENS, kv) if kv else None, rows)

    def split(self, node: Node, axes: Axes) -> Split:
        named = arguments(node)
        by_name = {"k": self.kv, "v": self.kv} | dict.fromkeys(("q", "grad_out", "out", "lse", "grad_lse"), self.q)
        operands: list[Placement] = []
        for name, arg in named.items():
            if name == "operands":
                operands += [self.rows.get(i) for i in range(len(arg))]
            elif arg in tensor_operands(node):
                operands.append(by_name.get(name))
        results: list[Placement] = [self.q] * 3
        if node.target is ops.attention_backward:
            results = [x or SUM for x in (self.q, self.kv, self.kv, *map(self.rows.get, named["wanted"]))]

        def emit(build: Builder, local: list[Node]) -> Node:
            args = dict(zip(named, with_operands(node, local)[0]))
            if not (self.q and self.q.dim == 0):
                args["q_layout"], args["kv_layout"] = (x.layout.encode() if x else [] for x in (self.q, self.kv))
                args["group"], args["spec"] = (axes.group.name, self._spec(Spec.from_text(named["spec"])).to_text())
            return build(node.target, *args.values())

        return Split(operands, [*results, None], emit)

    def _spec(self, spec: Spec) -> Spec:
        def by_row(node: expr.Expr, args: list[expr.Expr]) -> expr.Expr | None:
            if node.op == "load" and node.value in self.rows:
                return expr.rebuild(node, [expr.ROW if i is expr.Q else i for i in args])
            return None

        return dataclasses.replace(spec, score=expr.rewrite(spec.score, by_row), row_operands=tuple(self.rows))


def _dense_operands(spec: Spec, operands: list[Node], q_length: object) -> dict[int, int]:
    """The query dimension of each square that the graph computes. An input is whole already."""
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
