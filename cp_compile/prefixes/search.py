"""Decides at each call which tokens a graph can share. It looks at the inputs alone, so all ranks decide alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.attention.ops import attention
from cp_compile.compat.autograd import embedded_ids, is_gradient_watched, origins
from cp_compile.compat.sizes import hint
from cp_compile.compat.tensors import is_wrapper, uncounted, write_count
from cp_compile.ir.convention import Form, TokenDims
from cp_compile.ir.layout import MIN_TOKENS_PER_RANK
from cp_compile.ir.sizes import same, same_shape
from cp_compile.ir.spec import Spec
from cp_compile.passes.job import Job
from cp_compile.passes.nodes import all_nodes, arguments, is_tensor, upstream, value
from cp_compile.passes.prefixes.analysis import CannotShare
from cp_compile.passes.prefixes.keys import Keys
from cp_compile.prefixes.variants import Findings, Request, Variants
from cp_compile.runtime.packed import Packing, needs_only_sums
from cp_compile.runtime.prefix_tree import LEAST_SAVED, PrefixTree

_BATCH_FIRST = TokenDims(0, 1)
_TOO_LITTLE = "the rows have too little in common"


def find_source(job: Job) -> int | None:
    """The input that stands for the tokens: the ids of an embedding, or else hidden states.

    It only tells when a closer look may pay, so any choice gives the right result.
    """
    graph = job.module.graph
    inputs = graph.find_nodes(op="placeholder")
    plain = [x for x, formal in zip(inputs, job.convention.inputs) if formal.form is Form.PLAIN and not formal.is_state]
    rows = [x for x in plain if is_tensor(x) and value(x).ndim > 1 and not is_wrapper(value(x))]
    rows = [x for x in rows if value(x).layout == torch.strided and not any(same(n, 1) for n in value(x).shape[:2])]
    calls = [node for node in all_nodes(job.module) if node.target is attention]
    if any(Spec.from_text(arguments(node)["spec"]).score.op == "var" for node in calls):
        return None  # every token sees every other
    for node in graph.find_nodes(op="call_function", target=F.embedding):
        ids = node.args[0] if node.args else node.kwargs["input"]
        sources = upstream(graph, [ids])
        for x in rows:
            if x in sources and value(x).ndim == 2 and same_shape(value(x).shape, value(ids).shape):
                return inputs.index(x)
    states = [x for x in rows if value(x).ndim == 3 and value(x).is_floating_point()]
    states.sort(key=lambda x: (not value(x).requires_grad, -hint(value(x).shape[2])))
    return inputs.index(states[0]) if states and (calls or value(states[0]).requires_grad) else None


class Search:
    def __init__(self, job: Job) -> None:
        self._group, self._source, self._formals = job.group, find_source(job), job.convention.inputs
        self.variants = Variants(job)

    def tokens(self, args: Sequence[Any], packings: Mapping[int, Packing]) -> int:
        """How many the call has. 0 if it is not known to have rows of tokens."""
        if packings:
            return next(iter(packings.values())).tree.nodes.numel()
        return 0 if self._source is None else args[self._source].shape[:2].numel()

    def run(
        self, args: Sequence[Any], packings: Mapping[int, Packing], read: Callable[[int], Any]
    ) -> tuple[Request, Findings]:
        """`packings` are those of the inputs that are packed. `read` gives an input as the graph would get it."""
        request = self._first_look(args, packings, read)
        findings = self.variants.findings(request)
        tree = self._refined(request.tree, findings.keys, list(map(read, findings.keys.sources)))
        if not (tree.pays or (tree is request.tree and packings)):
            raise CannotShare(f"{_TOO_LITTLE}, given their positions, masks, labels and other inputs")
        if not self._is_long(tree):
            raise CannotShare("there are too few distinct tokens for the ranks")
        return request._replace(tree=tree), findings

    def _is_long(self, tree: PrefixTree) -> bool:
        return min(tree.size, tree.shape[1]) >= MIN_TOKENS_PER_RANK * self._group.size

    def _first_look(self, args: Sequence[Any], packings: Mapping[int, Packing], read: Callable[[int], Any]) -> Request:
        usable = {i: x for i, x in packings.items() if needs_only_sums(args[i]) and not self._formals[i].escapes}
        if usable:
            number, (tree, dims, _) = next(iter(usable.items()))
            usable = {i: x for i, x in usable.items() if x.tree.shape == tree.shape}
            tree = tree.refined([x.tree.nodes for x in usable.values() if x.tree is not tree], self._group)
            return Request(args, tree, (number, dims), {i: x.dims for i, x in usable.items()})
        if self._source is None or packings:
            raise CannotShare("the graph returns a view of its input, or its gradient is read")
        x, packed = args[self._source], {}
        if x.shape[:2].numel() <= LEAST_SAVED or not x.numel():
            raise CannotShare(_TOO_LITTLE)
        keys = [read(self._source)]
        if x.requires_grad and torch.is_grad_enabled():
            keys, packed = [*keys, *self._ids_behind(x, self._source)], {self._source: _BATCH_FIRST}
        with uncounted():
            outline = keys[-1] if keys[-1].ndim == 2 else keys[-1][..., :1]
            tree = PrefixTree([outline], self._group)
            tree = tree.refined(keys, self._group) if packed and tree.pays else tree
        if not (tree.pays and self._is_long(tree)):
            raise CannotShare(_TOO_LITTLE)
        return Request(args, tree, (self._source, _BATCH_FIRST), packed)

    def _ids_behind(self, x: Tensor, number: int) -> list[Any]:
        """Of the eager embeddings that made `x`. Rows that agree in them need only the sum of their gradients."""
        is_seen = x.is_leaf or is_gradient_watched(x) or self._formals[number].escapes
        found = [None] if is_seen or not x.is_contiguous() else list(map(embedded_ids, origins(x)))
        if any(ids is None or ids.shape != x.shape[:2] for ids in found):
            raise CannotShare("an input needs a gradient for each row")
        return found

    def _refined(self, tree: PrefixTree, keys: Keys, inputs: list[Any]) -> PrefixTree:
        """The graphs of all layers share one look at the data."""
        name = keys.name, *((id(x), write_count(x)) if isinstance(x, Tensor) else x for x in inputs)
        if name not in tree.refinements or any(isinstance(x, Tensor) and x.is_inference() for x in inputs):
            with uncounted(), torch.no_grad(), torch.autocast(tree.nodes.device.type, enabled=False):
                tensors = keys(inputs, tree.nodes, self._group)
                found = tensors if isinstance(tensors, str) else tree.refined(tensors, self._group)
            tree.refinements[name] = None if found is tree else found, inputs  # which keeps their ids taken
        outcome, _ = tree.refinements[name]
        if isinstance(outcome, str):
            raise CannotShare(outcome)
        return outcome or tree
