"""Compiles a module in place, also where Dynamo alone would skip its layers, and checks that the work is shared."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cp_compile.compat.dynamo import compiled_call, plain_call, replacing_hooks, set_compiled_call
from cp_compile.explain.meter import measure
from cp_compile.integrations.averaging import reduce_once
from cp_compile.integrations.recipe import Recipe
from cp_compile.ir.layout import MIN_TOKENS_PER_RANK
from cp_compile.runtime.packed import take_apart_packed
from cp_compile.runtime.sharded import ShardedTensor, shard
from cp_compile.runtime.warnings import report

#: The training call that is measured. The first two compile.
_MEASURED_CALL = 3
#: It is reported if less than this is sharded.
_LEAST_SHARE = 0.75
#: The attribute by which a layer of transformers calls ``checkpoint``.
CHECKPOINT = "_gradient_checkpointing_func"
#: transformers adds this hook again whenever checkpointing is switched on, as TRL does at each step.
#: Each new one would recompile the model. It also breaks the graph, and asks for a gradient of each row.
_REQUIRE_GRAD_HOOK = "make_inputs_require_grads"
#: The arguments in which ``generate`` may pass the tokens that its cache lacks.
_NEW_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")


def compile_in_place(module: nn.Module, recipe: Recipe) -> None:
    """Wrappers such as PEFT's hand ``generate`` to an inner module, so those are compiled too."""
    for each in module.modules():
        is_called = each is module or hasattr(type(each), "generate")
        if is_called and getattr(compiled_call(each), "recipe", None) != recipe:
            set_compiled_call(each, _Call(each, recipe))


class _Call:
    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        self.recipe, self._eager, self._training_calls = recipe, plain_call(module), 0
        self._compiled, self._decode = recipe.compile(self._eager), recipe.compile(self._eager, outputs="sharded")
        self._prefill = recipe.without_cuda_graphs().compile(self._eager, outputs=recipe.caches)
        self._layers = [x for x in module.modules() if hasattr(x, "gradient_checkpointing")]
        self._embeddings = [x for x in module.modules() if isinstance(x, nn.Embedding)]
        self._layer_call = recipe.compile(_call)
        self._require_grad = functools.partial(_require_grad, torch.zeros((), device="cpu", requires_grad=True))

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for embedding in self._embeddings:
                stack.enter_context(replacing_hooks(embedding, _REQUIRE_GRAD_HOOK, self._require_grad))
            if not torch.is_grad_enabled() or self.recipe.cp == 1:
                return self._for_inference(kwargs)(*args, **kwargs)
            self._training_calls += 1
            with self._compiling_within_checkpoints(), self._measured():
                return self._compiled(*args, **self._with_sharded_ids(kwargs))

    def _with_sharded_ids(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Around FSDP2's blocks the embedding runs eagerly, and would be whole on every rank, beyond any budget.

        The search for shared prefixes needs it whole, so rows that may share stay as they are.
        """
        ids, settings = kwargs.get("input_ids"), self.recipe.settings
        is_cut = any(isinstance(x, FSDPModule) for x in self._layers)
        if not (settings.memory_budget and is_cut and type(ids) is Tensor and ids.ndim == 2):
            return kwargs
        if (len(ids) > 1 and settings.share_prefixes) or ids.shape[1] < MIN_TOKENS_PER_RANK * self.recipe.cp:
            return kwargs
        return kwargs | {"input_ids": shard(ids, 1, mesh=settings.mesh)}

    def _for_inference(self, kwargs: dict[str, Any]) -> Callable[..., Any]:
        """``generate`` shards the prompt. A cache that this has left whole is read by each rank alone."""
        caches = [x for x in kwargs.values() if hasattr(x, "get_seq_length")]
        lengths = [kwargs[name].shape[1] for name in _NEW_TOKENS if kwargs.get(name) is not None]
        if not (caches and lengths):
            return self._compiled
        if lengths[0] >= MIN_TOKENS_PER_RANK * self.recipe.cp:
            return self._prefill
        return self._decode if _holds_shards(caches) else self._eager

    @contextlib.contextmanager
    def _compiling_within_checkpoints(self) -> Iterator[None]:
        """Trainers set a layer's checkpoint function anew as they go, so this holds for one call."""
        originals = {layer: vars(layer)[CHECKPOINT] for layer in self._layers if _is_hidden_from_dynamo(layer)}
        for layer, original in originals.items():
            vars(layer)[CHECKPOINT] = functools.partial(_checkpoint_shards, original, self._layer_call)
        try:
            yield
        finally:
            for layer, original in originals.items():
                vars(layer)[CHECKPOINT] = original

    @contextlib.contextmanager
    def _measured(self) -> Iterator[None]:
        if self._training_calls != _MEASURED_CALL:
            yield
            return
        with measure() as found:
            yield
        if found.sharded_share < _LEAST_SHARE:
            lines = "; ".join(found.flops.describe_lines(3))
            message = f"only {found.sharded_share:.0%} of a forward pass was sharded. Every rank ran {lines}."
            report(message, self.recipe.settings.strict, key="a measured pass")


def _holds_shards(x: Any) -> bool:
    """Of a cache, or of one of its parts."""
    if hasattr(x, "get_seq_length"):
        return _holds_shards(list(vars(x).values()))
    if isinstance(x, list | tuple):
        return any(map(_holds_shards, x))
    return isinstance(x, ShardedTensor) and not x._contents.is_materialized


def _is_hidden_from_dynamo(layer: nn.Module) -> bool:
    """A checkpoint that offloads, or follows FSDP2's hooks, runs eagerly, and turns Dynamo off within."""
    function = vars(layer).get(CHECKPOINT)
    if function is None or not layer.gradient_checkpointing:
        return False
    return getattr(function, "func", None) is not checkpoint or isinstance(layer, FSDPModule)


def _require_grad(zero: Tensor, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output if output.requires_grad else output + zero


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.disable
def _checkpoint_shards(
    original: Callable[..., Any], call: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The checkpoint is given plain shards, which it can save or offload, and runs a compiled layer."""
    taken_apart = list(map(take_apart_packed, args))
    rebuilders = [rebuild for _, rebuild in taken_apart]

    def run(*parts: Any, **kwargs: Any) -> Any:
        return call(function, *(rebuild(part) for rebuild, part in zip(rebuilders, parts)), **kwargs)

    return original(run, *(part for part, _ in taken_apart), **kwargs)


def leave_sums_to_wrappers(model: nn.Module) -> None:
    """Call it on what a library has made of a prepared module. That may be the module itself."""
    if any(isinstance(x, DistributedDataParallel | FSDPModule) for x in model.modules()):
        reduce_once(model)
