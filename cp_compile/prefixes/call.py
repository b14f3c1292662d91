"""Sends each call to the plain graph, or to its variant on a prefix tree."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cp_compile.compat.tensors import is_faking
from cp_compile.ir.convention import CallingConvention
from cp_compile.passes.job import Job
from cp_compile.passes.prefixes.analysis import CannotShare
from cp_compile.prefixes.search import Search
from cp_compile.prefixes.variants import Findings, Request
from cp_compile.runtime.activity import Prefixes, activity
from cp_compile.runtime.call import unwrapped, with_extra_inputs
from cp_compile.runtime.packed import Packing, expanded, packed, packing_of


@dataclass(eq=False)
class SharingGraph:
    plain: Callable[..., Sequence[Any]]
    convention: CallingConvention
    search: Search
    compile_job: Callable[[Job], Callable[..., Sequence[Any]]]

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Sequence[Any]:
        if is_faking():  # DDP's graph splitting
            return self.plain(*args)
        packings = {number: packing for number, x in enumerate(args) if (packing := packing_of(x))}
        if not (tokens := self.search.tokens(args, packings)):
            return self.plain(*args)
        given = with_extra_inputs(args, self.convention)
        try:
            request, findings = self.search.run(given, packings, functools.partial(self._read, given))
            variant = self.search.variants.compiled(request, findings, self.compile_job)
            outcome = Prefixes(tokens, request.tree.size)
        except CannotShare as reason:
            outcome = Prefixes(tokens, tokens, str(reason))
        for listener in activity.listeners:
            listener.append(outcome)
        return self.plain(*args) if outcome.reason else self._run(variant, request, findings)

    def _read(self, given: Sequence[Any], number: int) -> Any:
        formals = self.convention.inputs
        return unwrapped(given[number], formals[number]) if number < len(formals) else given[number]

    def _run(self, variant: Callable[..., Sequence[Any]], request: Request, findings: Findings) -> Sequence[Any]:
        args, tree = list(request.args), request.tree
        for number, dims in request.packed.items():
            args[number] = packed(args[number], Packing(tree, dims))
        outputs = list(variant(*args, *tree.inputs))
        for number, dims in findings.outputs.items():
            outputs[number] = expanded(outputs[number], Packing(tree, dims))
        return self.convention.with_views(request.args, outputs)
