"""Classifies blocks of the query-key square under a mask, without visiting every pair."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cp_compile.ir import expr
from cp_compile.ir.expr import Expr, Values
from cp_compile.kernels.interface import Kind

#: The most entries in any scratch tensor.
BUDGET = 1 << 22
_QUERY = frozenset({"q", "row"})
_INCREASING = ("exp", "log", "tanh", "sigmoid", "sqrt", "floor", "round", "cast")

#: The least and the greatest value over each block, or None if they are unknown.
Interval = tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class Side:
    """The queries or the keys, in blocks. A short block repeats its last token to fill its row."""

    rows: Tensor  # (blocks, width): indices into the buffer
    positions: Tensor  # (blocks, width): places in the sequence

    @staticmethod
    def of(positions: Tensor, borders: Sequence[int]) -> Side:
        edges = torch.as_tensor(borders, device=positions.device)
        offsets = torch.arange(int(edges.diff().max()), device=positions.device)
        rows = torch.minimum(edges[:-1, None] + offsets, edges[1:, None] - 1)
        return Side(rows, positions[rows])

    def __getitem__(self, blocks: slice | Tensor) -> Side:
        return Side(self.rows[blocks], self.positions[blocks])

    @property
    def sizes(self) -> Tensor:
        return self.rows[:, -1] - self.rows[:, 0] + 1


@dataclass(frozen=True)
class Mask:
    """A predicate, with the data it reads. An operand that this rank lacks is None."""

    predicate: Expr
    operands: Sequence[Tensor | None]
    scalars: Sequence[int]
    batch: int
    heads: int

    @property
    def lanes(self) -> tuple[int, int]:
        """How many batch entries and heads the mask tells apart."""
        variables = self.predicate.variables
        return self.batch if "b" in variables else 1, self.heads if "h" in variables else 1

    def values(self, **variables: Tensor) -> Values:
        return Values(variables, self.operands, self.scalars)  # type: ignore[arg-type]

    def bound(self, queries: Side, keys: Side) -> Tensor:
        """EMPTY, FULL or else PARTIAL for each ``(batch lane, query block, key block)``, over all heads."""
        batch, heads = self.lanes
        step = max(1, BUDGET // (batch * heads * len(keys.rows)))
        strips = []
        for start in range(0, len(queries.rows), step):
            strip = queries[start : start + step]
            shape = batch, heads, len(strip.rows), len(keys.rows)
            always, ever = (x.expand(shape) for x in _Bounds(self, strip, keys).truth(self.predicate))
            strips.append(_kinds(always.all(1), ever.any(1)))
        return torch.cat(strips, 1)

    def classify(self, queries: Side, keys: Side) -> Tensor:
        """The exact kind of each tile. Only tiles that `bound` leaves open are evaluated."""
        kinds = self.bound(queries, keys)
        heads, device = self.lanes[1], kinds.device
        area = queries.rows.shape[1] * keys.rows.shape[1]
        for batch in (kinds == Kind.PARTIAL).nonzero().split(max(1, BUDGET // (heads * area))):
            b, i, j = batch.unbind(1)
            q, kv = queries[i], keys[j]
            seen = self.values(
                b=b[:, None, None, None],
                h=torch.arange(heads, device=device)[:, None, None],
                q=q.positions[:, None, :, None],
                row=q.rows[:, None, :, None],
                kv=kv.positions[:, None, None, :],
            )(self.predicate).expand(len(b), heads, q.rows.shape[1], kv.rows.shape[1])
            lower = (kv.rows - kv.rows[:, :1])[:, None, None, :] <= (q.rows - q.rows[:, :1])[:, None, :, None]
            causal = _every(seen == lower) & (q.sizes == kv.sizes)
            found = _kinds(_every(seen), ~_every(~seen))
            kinds[b, i, j] = found.masked_fill(causal, Kind.CAUSAL)
        return kinds

    def blind_rows(self, queries: Side, keys: Side) -> Tensor:
        """``(batch lanes, head lanes, queries)``: which see no key. Both sides must be complete and in order."""
        (batch, heads), kinds = self.lanes, self.bound(queries, keys)
        q_length, kv_length = (int(side.positions[-1, -1]) + 1 for side in (queries, keys))
        b, h = torch.arange(batch)[:, None, None, None], torch.arange(heads)[:, None, None]

        def see_none(q: Tensor, kv: Tensor) -> Tensor:
            seen = self.values(b=b, h=h, q=q[:, None], kv=kv)(self.predicate)
            return ~seen.expand(batch, heads, len(q), kv.shape[-1]).any(-1)

        # Nearly every row sees its own token or a full block, and the others have few blocks to search.
        q = torch.arange(q_length)
        blind = see_none(q, (q + kv_length - q_length).clamp(min=0)[:, None])
        blind &= (kinds != Kind.FULL).all(-1).repeat_interleave(queries.sizes, 1)[:, None]
        open_blocks = (kinds == Kind.PARTIAL) & blind.any(1)[:, queries.positions].any(-1, keepdim=True)
        for i, j in open_blocks.any(0).nonzero().tolist():
            blind[:, :, queries.positions[i]] &= see_none(queries.positions[i], keys.positions[j])
        return blind


def _every(tiles: Tensor) -> Tensor:
    return tiles.flatten(1).view(torch.uint8).amin(1).bool()


def _kinds(always: Tensor, ever: Tensor) -> Tensor:
    return ever.to(torch.uint8) * Kind.PARTIAL - always.to(torch.uint8) * (Kind.PARTIAL - Kind.FULL)


class _Bounds:
    """Interval arithmetic on ``(batch, head, query block, key block)``.

    A part of the expression that reads only the query, or only the key, is evaluated token by token.
    Intervals take over where the two meet.
    """

    def __init__(self, mask: Mask, queries: Side, keys: Side) -> None:
        self.mask, self.queries, self.device = mask, queries, queries.rows.device
        batch, heads = (torch.arange(size, device=self.device) for size in mask.lanes)
        # The last dimension runs over a block's tokens.
        self.exact = mask.values(
            b=batch[:, None, None, None, None],
            h=heads[:, None, None, None],
            q=queries.positions[:, None],
            row=queries.rows[:, None],
            kv=keys.positions,
        )
        self.of: Callable[[Expr], Interval] = functools.cache(self._interval)

    def truth(self, node: Expr) -> tuple[Tensor, Tensor]:
        return self.of(node) or (torch.tensor(False, device=self.device), torch.tensor(True, device=self.device))

    def _interval(self, node: Expr) -> Interval:
        available = all(self.mask.operands[load.value] is not None for load in expr.loads(node))
        if available and not ("kv" in node.variables and node.variables & _QUERY):
            value = torch.atleast_1d(self.exact(node))
            return value.amin(-1), value.amax(-1)
        if node.op == "load":
            return self._load(node) if available else None
        args = [self.truth(arg) if arg.dtype == torch.bool else self.of(arg) for arg in node.args]
        known = [arg for arg in args if arg is not None]
        return _combine(node, *known) if len(known) == len(args) else None

    def _load(self, node: Expr) -> Interval:
        operand = self.exact.operands[node.value]
        dims = [dim for dim, index in enumerate(node.args) if index.variables & _QUERY]
        if len(dims) > 1 or node.args[dims[0]].variables - _QUERY:
            return operand.amin().to(node.dtype), operand.amax().to(node.dtype)
        # A dense mask: pool each block of its rows, then read the columns.
        dim, indices = dims[0], list(self.exact.indices(node))
        blocks = (operand.index_select(dim, rows.flatten()) for rows in indices[dim])
        pooled = zip(*((block.amin(dim), block.amax(dim)) for block in blocks))
        indices[dim] = torch.arange(len(self.queries.rows), device=self.device)[:, None, None]
        low, high = (torch.stack(side, dim)[tuple(indices)].to(node.dtype) for side in pooled)
        return low.amin(-1), high.amax(-1)


def _combine(node: Expr, *args: tuple[Tensor, Tensor]) -> Interval:
    """Each comparison is written so that a NaN bound leaves the block open."""
    op, (a, A), (b, B) = node.op, args[0], args[-1]
    if op == "where":
        x, X = args[1]
        return (
            torch.where(a, x, torch.where(A, torch.minimum(x, b), b)),
            torch.where(a, X, torch.where(A, torch.maximum(X, B), B)),
        )
    if op == "cast" and node.dtype == torch.bool:
        return (a > 0) | (A < 0), (a != 0) | (A != 0)
    if op in ("cast", "round"):
        narrow = getattr(torch, node.value) if node.value else node.dtype
        return a.to(narrow).to(node.dtype), A.to(narrow).to(node.dtype)
    function = expr.POINTWISE[op]
    if op in _INCREASING:
        return function(a), function(A)
    if op in ("add", "min", "max") or (op in ("and", "or") and node.dtype == torch.bool):
        return function(a, b), function(A, B)
    if op in ("neg", "not"):
        return function(A), function(a)
    if op == "sub":
        return a - B, A - b
    if op == "abs":
        return torch.maximum(a, -A).clamp(min=0), torch.maximum(-a, A)
    if op == "lt":
        return A < b, ~(a >= B)  # noqa: SIM300
    if op == "le":
        return A <= b, ~(a > B)  # noqa: SIM300
    if op == "eq" or (op == "xor" and node.dtype == torch.bool):
        always, never = (a == B) & (A == b), (a > B) | (A < b)  # noqa: SIM300
        return (always, ~never) if op == "eq" else (never, ~always)
    if op == "mul" or (op in ("div", "floordiv") and bool((b > 0).all())):
        corners = [function(x, y) for x in (a, A) for y in (b, B)]
        return functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)
    if op == "mod" and bool((b > 0).all()):
        one_period = (b == B) & (a // b == A // b)
        return torch.where(one_period, a % b, 0), torch.where(one_period, A % b, B)
    return None
