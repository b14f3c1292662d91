"""Runs TRL's fused head and log-softmax on each rank's own tokens.

It is an autograd function whose rows are independent. Its loops and kernels hide that from the rules.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cp_compile.comm.agreement import Agreement
from cp_compile.comm.group import Group
from cp_compile.compat.autograd import has_hooks
from cp_compile.integrations.averaging import averaged
from cp_compile.runtime.activity import Work, activity
from cp_compile.runtime.sharded import ShardedTensor, full, take_apart

#: The attribute of ``trl.trainer.utils`` through which every trainer calls it.
FUNCTION = "_ChunkedLogProbFunction"


def shard_fused_head() -> None:
    """It lasts for the process, and changes nothing for plain tensors."""
    module = importlib.import_module("trl.trainer.utils")
    if isinstance(function := getattr(module, FUNCTION, None), type):
        setattr(module, FUNCTION, _OnShards(function))


class _OnShards:
    def __init__(self, function: Any) -> None:
        self._function = function

    @torch.compiler.disable
    def apply(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        """Each tensor of `rest`, and each result, has a row for each token. Results are small, and are gathered."""
        if not (isinstance(hidden, ShardedTensor) and hidden._is_sharded() and hidden.sharded_dim == 0):
            return self._function.apply(full(hidden), weight, bias, *rest)
        group, shard = hidden._contents.group, hidden._shard_between_graphs()
        local, rebuild = take_apart(hidden)
        rest = full(rest)
        weights = _summed_over(group, [weight, bias], hidden, rest)
        own = [shard.take(x, group.rank) if isinstance(x, Tensor) else x for x in rest]
        with activity.doing(work := Work({}, group.size)):
            results = self._function.apply(local, *weights, *own)
        if node := results[0].grad_fn:
            activity.follow(node, work)
        return tuple(x if x is None else full(rebuild(x)) for x in results)


def _summed_over(group: Group, weights: Sequence[Any], hidden: ShardedTensor, rest: Sequence[Any]) -> list[Any]:
    """`weights`, such that their gradients are summed over the group. The ranks also compare the call."""
    trained = [x for x in weights if x is not None and x.requires_grad and torch.is_grad_enabled()]
    facts: dict[Any, Any] = {("step", ""): "the fused head"} | hidden._contents.lineage.facts()
    facts |= {("input", f"number {i} of the fused head"): x for i, x in enumerate(rest) if isinstance(x, Tensor)}
    agreement = Agreement(group, facts, has_hooks=any(map(has_hooks, trained)))
    agreement.finish()
    replaced = dict(zip(trained, averaged(trained, group, agreement.has_hooks))) if trained else {}
    for x in replaced.values():
        x.register_hook(lambda grad: None if grad is None else grad * group.size)
    return [replaced.get(x, x) for x in weights]
