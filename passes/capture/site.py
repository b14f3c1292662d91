"""What all spellings of attention share: bringing q, k and v to ``(B, H, S, D)`` and calling our op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cp_compile.attention import ops as attention_ops
from cp_compile.compat.sizes import assume, hint
from cp_compile.compat.tensors import is_foreign_subclass, is_transformed, real_tensors
from cp_compile.ir import expr
from cp_compile.ir.expr import Expr, apply
from cp_compile.ir.sizes import Size, same, same_shape
from cp_compile.ir.spec import Spec
from cp_compile.passes.aliasing import is_pristine, is_unchanged_between
from cp_compile.passes.builder import Builder
from cp_compile.passes.capture.backends import sdpa_backends_at
from cp_compile.passes.capture.scores import ScoreLifter
from cp_compile.passes.job import Job
from cp_compile.passes.masks.lifter import ZERO, Index
from cp_compile.passes.nodes import aten, is_tensor, name_of, value
from cp_compile.passes.sharding.randomness import draw_seed


def is_plain(*nodes: Any) -> bool:
    """Whether these are ordinary, non-empty float tensors."""
    fakes = [value(node) for node in nodes]
    return all(map(is_tensor, nodes)) and all(
        x.is_floating_point()
        and x.element_size() > 1
        and not (x.is_nested or is_transformed(x) or is_foreign_subclass(x))
        and all(map(hint, x.shape))
        for x in fakes
    )


def batch_and_head(lifter: ScoreLifter, lead: Sequence[Size]) -> Index:
    """The index of each dimension before the last two. The first is the batch; the others make the head."""
    index: list[Expr] = []
    head = expr.H
    for size in lead[:1:-1]:
        index, head = ([apply("mod", head, lifter.number(size)), *index], apply("floordiv", head, lifter.number(size)))
    return tuple(ZERO if same(size, 1) else i for i, size in zip((expr.B, head, *index), lead))


@dataclass(frozen=True)
class Site:
    """A node that may be attention. New nodes go ahead of it."""

    node: Node
    build: Builder
    job: Job
    #: Tells apart the ranks of tensor parallelism that hold different heads, so that their dropout differs.
    part: int = 0

    def attend(
        self, tensors: Sequence[Node], lead: Sequence[Size], lifter: ScoreLifter, score: Expr, scale: Any, dropout: Any
    ) -> tuple[Node, Node]:
        """Out and lse, with the leading dimensions `lead`, to which q, k and v broadcast."""
        build = self.build
        score, operands, scalars = lifter.collect(score)
        if len(lead) == 1 and not all(same_shape(value(x).shape[:-2], lead) for x in tensors):  # grouped heads
            score = expr.rewrite(score, lambda node, _: expr.H if node is expr.B else None)
        batch = lead[0] if len(lead) > 1 or "b" in score.variables else 1
        q, k, v = (self._with_heads(x, lead, batch, i > 0) for i, x in enumerate(tensors))
        assume(value(k).shape[2] == value(v).shape[2])  # two caches come with a symbol each
        groups = [self._unrepeated(x) for x in (k, v)]
        k, v = groups if same(*(value(x).shape[1] for x in groups)) else (self._repeated(x, q) for x in (k, v))
        q, k, v = (build.cast(x, lifter.dtype) for x in (q, k, v))
        scale = 1 / math.sqrt(int(value(q).shape[-1])) if scale is None else float(value(scale))
        settings = self.job.settings_at(self.node)
        how = settings.strategy, settings.kernel, settings.machine(self.job.device, self.job.ranks_per_node)
        spec = Spec(score, scale, float(value(dropout)), *how, sdpa_backends_at(self.node))
        seed = draw_seed(build, value(q).device) if spec.dropout else None
        seed = build(aten.add.Tensor, seed, self.part) if seed and self.part else seed
        results = build(
            attention_ops.attention, q, k, v, operands, scalars, seed, spec.to_text(), *attention_ops.UNSHARDED
        )
        out, lse, level = (build.item(results, i) for i in range(3))
        lse = build(aten.add.Tensor, lse, level)
        return build.reshape(out, [*lead, *value(out).shape[2:]]), build.reshape(lse, [*lead, value(lse).shape[2]])

    def replace(self, node: Node, new: Node) -> None:
        """The new node takes over the old one's strides, and its record of aliases and writes."""
        new = self.build.ordered_like(self.build.cast(new, value(node).dtype), value(node))
        if not is_pristine(node):  # our op saves its result
            new = self.build(aten.clone.default, new)
        new.meta["example_value"] = value(node)
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)

    def replace_each(self, results: Sequence[Node]) -> None:
        """For a node that returns a tuple. Results past those given must be unused."""
        for user in list(self.node.users):
            if user.args[1] < len(results):
                self.replace(user, results[user.args[1]])
            else:
                self.node.graph.erase_node(user)
        self.node.graph.erase_node(self.node)

    def _with_heads(self, x: Node, lead: Sequence[Size], batch: Size, is_kv: bool) -> Node:
        *own, tokens, width = value(x).shape
        own, full = [1] * (len(lead) - len(own)) + own, list(lead)
        if is_kv:  # query heads that share a K/V head are neighbours
            for dim in range(len(lead) - 1, 0 if not same(batch, 1) else -1, -1):
                full[dim] = own[dim]
                if not same(own[dim], 1):
                    break
        if not same_shape(own, full):
            x = self.build(aten.expand.default, x, [*full, tokens, width])
        return self.build.reshape(x, [batch, math.prod(full[1:] if not same(batch, 1) else full), tokens, width])

    def _repeated(self, x: Node, q: Node) -> Node:
        times = value(q).shape[1] // value(x).shape[1]
        return x if same(times, 1) else self.build(aten.repeat_interleave.self_int, x, times, 1)

    def _unrepeated(self, x: Node) -> Node:
        """`x` before its heads were repeated, so that K and V travel with their own head count."""
        node, order = x, list(range(4))  # dimension d of x is dimension order[d] of node
        while node.all_input_nodes and is_tensor(source := node.all_input_nodes[0]):
            name, old, new, head = name_of(node), value(source), value(node), order[1]
            found = None
            is_unchanged = all(is_unchanged_between(each, node, self.node) for each in (node, source))
            if not is_unchanged or old.requires_grad != new.requires_grad:
                break
            if name == "repeat_interleave" and not any(map(is_tensor, node.all_input_nodes[1:])):
                differs = [not same(a, b) for a, b in zip(old.shape, new.shape)]
                found = source if differs == [dim == head for dim in range(4)] else None
            elif name in _RESHAPES and old.ndim == 5 and name_of(source) in ("expand", "expand_as"):
                merged = [*old.shape[:head], old.shape[head] * old.shape[head + 1], *old.shape[head + 2 :]]
                unexpanded = source.all_input_nodes[0]
                single = [*old.shape[: head + 1], 1, *old.shape[head + 2 :]]
                if same_shape(merged, new.shape) and same_shape(single, value(unexpanded).shape):
                    found = self.build(aten.squeeze.dim, unexpanded, head + 1)
            elif name in ("transpose", "permute", "mT") and old.ndim == 4:
                order = [_permutation(node)[dim] for dim in order]
                node = source
                continue
            elif name in (*_RESHAPES, "contiguous", "clone") and same_shape(old.shape, new.shape):
                node = source
                continue
            return self.build(aten.permute.default, found, order) if found else x
        return x


_RESHAPES = ("reshape", "view", "flatten")


def _permutation(node: Node) -> list[int]:
    """Which dimension of its operand each dimension of a transposition is."""
    with real_tensors():
        probe = torch.empty(1, 2, 3, 4, device="meta")
        method = getattr(probe, name_of(node))
        return [size - 1 for size in (method(*node.args[1:], **node.kwargs) if callable(method) else method).shape]
