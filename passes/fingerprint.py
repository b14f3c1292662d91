"""Hashes a Dynamo graph with the settings that shape its compiled code, for the ranks to compare."""

import re

import torch
from torch.fx import Graph

from cp_compile import ops
from cp_compile.comm.agreement import fingerprint
from cp_compile.compat.aot import partitioner_settings
from cp_compile.compat.dynamo import source_name
from cp_compile.passes import aot
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, is_tensor, name_of, value


def hash_program(graph: Graph, job: Job) -> None:
    """It leaves out sizes that are nodes: Dynamo's symbols for local sizes, and their names, can differ by rank."""
    nodes = [x for x in all_nodes(job.module) if not isinstance(value(x), torch.SymInt | torch.SymBool)]
    names = {x: source_name(x) for x in nodes if x.op == "placeholder" and x.graph is graph}
    names |= {x: str(number) for number, x in enumerate([x for x in nodes if x not in names])}
    calls = []
    for node in nodes:
        args = node.args[:-1] if node.target in (ops.from_local, ops.to_local) else node.args  # without the rank
        if node.op != "placeholder":
            calls.append((name_of(node), torch.fx.map_arg((args, node.kwargs), names.get)))
    text = re.sub(r"index=\d+|cuda:\d+|0x[0-9a-f]+", "", repr(calls))
    dtypes = [value(x).dtype for x in nodes if is_tensor(x)]  # as autocast has made them
    settings = bool(job.convention.averaged), job.settings.outputs, job.settings.compiler, job.settings.chunk_logits
    job.program = fingerprint((text, dtypes, settings, partitioner_settings(), aot.source_hash()))
