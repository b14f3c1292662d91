"""What one attention call computes and how the user wants it run, as the text argument of its op."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass

from cp_compile.ir import expr
from cp_compile.ir.expr import Expr


@dataclass(frozen=True)
class Machine:
    """The speeds that the cost model assumes. All ranks must hold the same values."""

    ranks_per_node: int
    flops: float  # per second and rank, in attention
    intra_node_bandwidth: float  # bytes per second and rank
    inter_node_bandwidth: float
    latency: float  # seconds per exchange
    memory_bandwidth: float  # bytes per second that a rank's copies read and write


@dataclass(frozen=True)
class Spec:
    """``softmax(score(scale * q . k)) @ v``. A mask is a score of -inf."""

    score: Expr
    scale: float
    dropout: float
    strategy: str
    kernel: str
    machine: Machine
    #: Those that ``sdpa_kernel`` allowed where the program called attention, the preferred first.
    sdpa_backends: tuple[str, ...]
    #: Operands that are sharded like the queries. They are indexed by the variable ``row``.
    row_operands: tuple[int, ...] = ()
    #: If the last operand lists keys for each query, the score function of those. `score` hides them.
    listed: Expr | None = None
    #: Among how many ranks the batch or the heads are divided, so that each makes a call of its own.
    folded_over: int = 1
    #: In how many groups the heads are exchanged and computed, one after another. It is None with no memory budget.
    head_groups: int | None = None

    @property
    def only_listed(self) -> bool:
        return self.listed is not None and self.score.op == "const"

    def to_text(self) -> str:
        fields = vars(self) | {"score": expr.to_text(self.score), "machine": dataclasses.astuple(self.machine)}
        fields["listed"] = self.listed and expr.to_text(self.listed)
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def from_text(text: str) -> Spec:
        fields = json.loads(text)
        fields["score"], fields["machine"] = expr.from_text(fields["score"]), Machine(*fields["machine"])
        fields["listed"] = fields["listed"] and expr.from_text(fields["listed"])
        return Spec(**fields | {name: tuple(fields[name]) for name in ("sdpa_backends", "row_operands")})
