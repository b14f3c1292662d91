"""Ties a graph to the memory plan that the ledger chooses. When it chooses another, Dynamo compiles again."""

from collections.abc import Callable, Sequence
from typing import Any

from cp_compile.comm.agreement import fingerprint
from cp_compile.compat.dynamo import graph_break, recompile_unless_sizes
from cp_compile.compat.retracing import places_of_symbols
from cp_compile.compat.sizes import hint
from cp_compile.errors import MemoryBudgetError
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, is_tensor, outputs_of, source_line, value
from cp_compile.runtime.budget import BudgetedGraph, Demands, Ledger, Role


def plan_memory(job: Job) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Sets the job's plan, and returns the wrapper for its compiled graph."""
    budget, group = job.settings.memory_budget, job.group
    if budget is None or not job.footprints:
        return lambda compiled: compiled
    examples = list(map(value, job.module.graph.find_nodes(op="placeholder")))[: len(job.convention.inputs)]
    used = {symbol for footprint in job.footprints for size in footprint.sizes for symbol in size.free_symbols}
    places = {symbol: place for symbol, place in places_of_symbols(examples).items() if symbol in used}

    def read_symbols(args: Sequence[Any]) -> list[Any]:
        return [args[number] if read is int else read(args[number]) for number, read in places.values()]

    role = Role.PIECE if job.is_piece else Role.WHOLE if _is_whole(job) else Role.PART
    demands, sizes = Demands(_identity(job), job.footprints, list(places), role), read_symbols(examples)
    plan = job.memory_plan = group.part(Ledger).choose(demands.at(list(map(hint, sizes))), budget)
    job.program = fingerprint((job.program, plan))

    def is_still_chosen(values: Sequence[int]) -> bool:
        try:
            return group.part(Ledger).choose(demands.at(values), budget) == plan
        except MemoryBudgetError:  # the next compile raises it
            return False

    recompile_unless_sizes(is_still_chosen, sizes, "cp_compile's memory plan changed")
    return lambda compiled: BudgetedGraph(compiled, budget, plan, demands, read_symbols, group)


def _identity(job: Job) -> int:
    """The same for a program's graph whether its sizes are numbers or symbols."""
    nodes = [x for x in all_nodes(job.module) if is_tensor(x) and x.op != "placeholder" and value(x).requires_grad]
    state = [x.name for x in job.convention.inputs if x.is_state]
    return fingerprint((sorted(set(map(source_line, nodes))), sorted(state), job.settings.memory_budget))


def _is_whole(job: Job) -> bool:
    """Whether it has no backward pass, or goes from plain inputs to a loss."""
    trained = [value(outputs_of(job.module.graph)[number]) for number in job.trained_outputs - set(job.sharded_outputs)]
    has_loss = any(x.ndim == 0 for x in trained)
    return not job.trained_outputs or (has_loss and not job.convention.takes_shards and not graph_break(job.module))
