"""What every kernel is given, and what it hands back.

Shapes: q is ``(B, H, Sq, D)``, k is ``(B, G, Sk, D)`` and v is ``(B, G, Sk, Dv)``, where G divides H.
The last stride of each is 1; the other strides are free, and may be 0. ``lse`` is ``(B, H, Sq)``, a
natural logarithm, in float32 (float64 for float64 inputs).
"""

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cp_compile.ir.expr import Expr, Values
from cp_compile.kernels.accumulator import Accumulator

#: The most queries, and the most keys, in a tile.
TILE = 128
ALL = slice(None)
#: Matrix products per query-key pair: two forward and five backward.
PRODUCTS = 7


class Kind(enum.IntEnum):
    """What the mask leaves of a tile."""

    EMPTY = 0
    FULL = 1
    CAUSAL = 2  # a square whose row i sees its columns 0 to i
    PARTIAL = 3


@dataclass(frozen=True, eq=False)
class Tiles:
    """The sparsity of one query buffer over one key buffer. All layers of a step share it.

    The borders cut each buffer into blocks of 1 to `TILE` tokens. A short block may stand anywhere.
    Positions are consecutive within a block.
    """

    q_positions: Tensor  # (Sq,) int64, on the device: each query's place in the whole sequence
    kv_positions: Tensor  # (Sk,)
    q_borders: Sequence[int]  # from 0 to Sq
    kv_borders: Sequence[int]  # from 0 to Sk
    kinds: Tensor  # (B or 1, query blocks, key blocks) uint8, on the CPU
    derived: dict[Any, Any] = field(default_factory=dict)  # a kernel's own form of the above

    def work(self, q: Tensor) -> float:
        """The tiles to compute, over all batch entries and heads."""
        return q.shape[0] * q.shape[1] * self._mean_count

    @property
    def is_empty(self) -> bool:
        return not self._mean_count

    @functools.cached_property
    def _mean_count(self) -> float:
        return int(self.kinds.count_nonzero()) / max(len(self.kinds), 1)


@dataclass(frozen=True, eq=False)
class Scoring:
    """How ``q . k`` becomes the softmax's input: ``where(mask, score(scale * q . k), -inf)``."""

    scale: float
    mask: Expr  # true throughout a FULL tile; never depends on the score
    score: Expr  # the bare variable when there is no score function; may be -inf
    operands: Sequence[Tensor] = ()  # any dtype, rank and strides
    scalars: Sequence[int] = ()
    first_head: int = 0  # the variable h of the buffer's first query head
    dropout: float = 0.0  # of the weights, after the softmax; lse does not see it
    seed: Tensor | None = None  # 0-d int64; the draw depends on (seed, b, h, q, kv) alone

    def on(self, tiles: Tiles, q: Tensor, batch: slice, rows: slice, columns: slice) -> Values:
        """Evaluates expressions over a rectangle, to tensors that broadcast to ``(B, H, rows, columns)``."""
        b, h, row = (torch.arange(size, device=q.device) for size in q.shape[:3])
        variables = {
            "b": b[batch, None, None, None],
            "h": h[None, :, None, None] + self.first_head,
            "q": tiles.q_positions[None, None, rows, None],
            "row": row[None, None, rows, None],
            "kv": tiles.kv_positions[None, None, None, columns],
        }
        return Values(variables, self.operands, self.scalars)


class Upstream(NamedTuple):
    """What the backward pass knows of each query. `out` and `lse` cover all keys, on all ranks."""

    grad_out: Tensor
    out: Tensor
    lse: Tensor  # finite, also for a row that sees no key
    grad_lse: Tensor | None = None


class Sums(NamedTuple):
    """What the backward pass adds to."""

    dq: Accumulator
    dkv: Accumulator
    operands: Mapping[int, Tensor]  # for each wanted gradient a contiguous buffer, of lse's dtype


class Kernel(Protocol):
    """A module with these two functions. Each adds the terms of every non-empty tile once.

    In a term of `result`, a row that sees no key has out 0 and lse -inf.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scoring: Scoring, result: Accumulator) -> None: ...

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, tiles: Tiles, scoring: Scoring, sums: Sums
    ) -> None: ...
