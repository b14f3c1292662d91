"""SDPA in eager code, as in a frame that Dynamo has skipped: its fused ops become ours if the queries are sharded."""

from typing import Any

import torch
from torch import Tensor

from cp_compile import options
from cp_compile.attention.digest import digest
from cp_compile.attention.ops import attention, attention_backward, mask_operands
from cp_compile.comm.agreement import fingerprint
from cp_compile.comm.mesh import find_group
from cp_compile.compat.autograd import are_saved_tensors_copied, next_node
from cp_compile.compat.distributed import resolve_process_group
from cp_compile.compat.tensors import schema_of
from cp_compile.ir import expr
from cp_compile.ir.expr import KV, B, H, Q, apply
from cp_compile.ir.layout import MIN_TOKENS_PER_RANK, Layout, Shard
from cp_compile.ir.sizes import dim_order, unexpanded
from cp_compile.ir.spec import Spec
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.kernels.choice import sdpa_backends
from cp_compile.passes.capture.sdpa import masked
from cp_compile.passes.nodes import aten
from cp_compile.runtime.contents import Contents, Lineage
from cp_compile.runtime.provenance import provenance
from cp_compile.runtime.sharded import ShardedTensor, in_order_of, is_sharded, local_under, meet, plain

_TOKENS = 2
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


class _Call:
    """The arguments of one of ATen's fused ops, forward or backward, as those of ours. Making it communicates."""

    def __init__(self, op: Any, named: dict[str, Any], like: ShardedTensor) -> None:
        self._like, group = like._contents, like._contents.group
        tensors = [x for x in named.values() if isinstance(x, Tensor) and x.ndim == 4]
        sources = [x._contents for x in tensors if is_sharded(x)]  # type: ignore[attr-defined]
        name = fingerprint((op, named["is_causal"], named["scale"]))
        lineage = Lineage.after(name, sources, [plain(x) for x in tensors if not is_sharded(x)])
        meet(self._like, lineage, self._like.timeout)
        self._lineage = lineage.compared()

        q, k, v = (named[name] for name in ("query", "key", "value"))
        self.queries, self.keys = (Shard(_TOKENS, Layout.zigzag(x.shape[_TOKENS], group.size)) for x in (q, k))
        local = [local_under(x, shard, group) for x, shard in ((q, self.queries), (k, self.keys), (v, self.keys))]
        bias = [plain(x) for x in map(named.get, ("attn_mask", "attn_bias")) if x is not None]
        bias = [unexpanded(x[(None,) * (4 - x.ndim)]) for x in bias]
        spec = self._spec(named, bias)
        read = [bias[number] for number in mask_operands(spec)]
        names = digest(read, [True], "", [], [], group.name, None)[:-1] if read else []
        layouts = self.queries.layout.encode(), self.keys.layout.encode()
        self.args = *local, bias, [], None, spec.to_text(), *layouts, group.name, names, None

    def _spec(self, named: dict[str, Any], bias: list[Tensor]) -> Spec:
        q = named["query"]
        score = expr.var("score", statistics_dtype(q.dtype))
        for x in bias:
            index = [expr.const(0) if size == 1 else i for i, size in zip((B, H, Q, KV), x.shape)]
            score = apply("add", score, expr.cast(expr.load(0, index, x.dtype), score.dtype))
        score = masked(score, apply("le", KV, Q)) if named["is_causal"] else score
        settings, (_, ranks_per_node) = options.resolve({}), find_group(resolve_process_group(self._like.group.name))
        how = settings.strategy, settings.kernel, settings.machine(q.device, ranks_per_node), sdpa_backends()
        return Spec(score, q.shape[-1] ** -0.5 if named["scale"] is None else named["scale"], 0.0, *how)

    def wrap(self, results: list[Tensor], shards: list[Shard]) -> list[ShardedTensor]:
        wrapped: list[ShardedTensor] = []
        for local, shard in zip(results, shards):
            lineage = Lineage(hash((self._lineage.history, len(wrapped))))
            like = torch.empty_permuted(shard.shape(local.shape, None), dim_order(local), device="meta")
            wrapped.append(
                ShardedTensor(Contents.derived(self._like, local, shard, lineage), like.shape, like.stride())
            )
        return wrapped


def _named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {x.name.rstrip("_"): x.default_value for x in schema_of(op).arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def _forward(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The results that only the op's own backward would read are left empty."""
    named = _named(op, args, kwargs)
    q, lengths = named["query"], {named[name].shape[_TOKENS] for name in ("query", "key")}
    if not is_sharded(q) or q.sharded_dim != _TOKENS or q._contents.group.size == 1 or named["dropout_p"]:
        return NotImplemented
    is_learned = getattr(named.get("attn_bias"), "requires_grad", False)
    if is_learned or min(lengths) < MIN_TOKENS_PER_RANK * q._contents.group.size:
        return NotImplemented
    if named["is_causal"] and len(lengths) > 1:  # the ops differ in the corner from which they count
        return NotImplemented
    if are_saved_tensors_copied():  # the backward pass knows this call by its sharded lse
        return NotImplemented
    provenance().sharded_attention.append(next_node() - 1)
    call = _Call(op, named, q)
    others = [q._contents.like.new_empty(0) if x.type == torch.TensorType.get() else 0 for x in schema_of(op).returns]
    out, lse, *_ = attention(*call.args)
    out = out if "efficient" in op.name() else in_order_of(q, out)
    return *call.wrap([out, lse], [call.queries] * 2), *others[2:]


def _backward(op: Any, *args: Any, **kwargs: Any) -> Any:
    named = _named(op, args, kwargs)
    if not isinstance(lse := named["logsumexp"], ShardedTensor):
        return NotImplemented
    call = _Call(op, named, lse)
    upstream = [local_under(x, call.queries, lse._contents.group) for x in (named["grad_out"], named["out"], lse)]
    grads = call.wrap(attention_backward(*call.args, *upstream, None, [])[:3], [call.queries, call.keys, call.keys])
    return *grads, *[None] * (len(schema_of(op).returns) - 3)


ATTENTION_CASES = {
    getattr(aten, f"_scaled_dot_product_{kernel}{suffix}").default: function
    for kernel in _KERNELS
    for suffix, function in (("", _forward), ("_backward", _backward))
}
