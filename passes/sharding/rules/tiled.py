"""The rule of a subgraph that runs a few rows at a time."""

from typing import Any

from torch.fx import Node

from cp_compile.ir.placement import SUM
from cp_compile.passes.nodes import results_of, value
from cp_compile.passes.sharding.factors import Factors, factors


@factors("cp_compile::by_rows", is_costly=True)
def _by_rows(node: Node, named: dict[str, Any]) -> Factors:
    operands = [["row", None]] * len(named["rows"]) + [[None] * value(x).ndim for x in named["shared"]]
    kinds = zip(named["kinds"], results_of(node))
    return Factors(operands, [["row", None] if kind == "rows" else [None] * x.ndim for kind, x in kinds], SUM)
