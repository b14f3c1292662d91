"""Stand-ins for the kernels of linear recurrences, and for transformers' versions of them in plain torch."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cp_compile.integrations.libraries.substitution import Function, matching
from cp_compile.integrations.libraries.user_kernels import by_rule
from cp_compile.kernels.accumulator import statistics_dtype
from cp_compile.recurrence.ops import UNSHARDED, recurrence

#: A gate that leaves nothing of the state, as at the start of a document. With -inf, sums of gates would be lost.
_RESET = -200.0
_IGNORED = ("chunk_size", "cu_seqlens_cpu", "chunk_indices", "disable_recompute", "safe_gate")


def _reset_at(g: Tensor, document: Tensor) -> Tensor:
    """`document` numbers the tokens. The first one keeps its gate."""
    starts = document != torch.cat([document[..., :1], document[..., :-1]], -1)
    return torch.where(starts[..., None, None], _RESET, g)


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    /,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Any:
    """Gated DeltaNet, with a gate for each head, or KDA, with one for each of its channels."""
    if g is None or q.shape[1] == 0 or options.get("transpose_state_layout") or options.get("head_first"):
        return NotImplemented
    dtype, exact = v.dtype, statistics_dtype(v.dtype)
    q, k, g, beta = (x.to(exact) for x in (q, k, g if g.ndim == 4 else g[..., None], beta[..., None]))
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    if options.get("use_gate_in_kernel"):
        g = _gate(g, options.get("A_log"), options.get("dt_bias"), options.get("lower_bound"))
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    # Only a caller that has a state for each document makes the host wait for the borders.
    borders = cu_seqlens if output_final_state or initial_state is not None else None
    if cu_seqlens is not None and borders is None:
        g = _reset_at(g, torch.searchsorted(cu_seqlens.long(), torch.arange(g.shape[1], device=g.device), right=True))
    initial = None if initial_state is None else initial_state.to(exact).unsqueeze(0 if borders is None else 1)
    out, final = recurrence(q.to(dtype), k.to(dtype), v, g, beta, initial, borders, *UNSHARDED)[:2]
    if borders is not None and initial is not None:  # a document may have no tokens
        final = torch.where((borders[1:] == borders[:-1]).view(-1, 1, 1, 1, 1), initial, final)
    return out, final.flatten(0, 1) if output_final_state else None


def _gate(raw: Tensor, log_rate: Tensor | None, bias: Tensor | None, lower_bound: float | None) -> Tensor:
    raw = raw if bias is None else raw + bias.view(raw.shape[2:])
    rate = 1.0 if log_rate is None else log_rate.to(raw.dtype).exp().view(-1, 1)
    return -rate * F.softplus(raw) if lower_bound is None else lower_bound * torch.sigmoid(rate * raw)


_DELTA_OPTIONS = (
    *("use_gate_in_kernel", "A_log", "dt_bias", "lower_bound", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
    *("transpose_state_layout", "head_first"),
)


def _mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, /, **options: Any) -> Any:
    """Its states have the values' dimension first. The result is in float32."""
    if x.shape[1] == 0:
        return NotImplemented
    exact = statistics_dtype(x.dtype)
    skip, gate, bias, initial, document = map(options.get, ("D", "z", "dt_bias", "initial_states", "seq_idx"))
    dt = dt.to(exact) if bias is None else dt.to(exact) + bias
    dt = F.softplus(dt) if options.get("dt_softplus") else dt
    dt = dt.clamp(*options["dt_limit"])[..., None]
    g = dt * A.to(exact)[:, None]
    g = g if document is None else _reset_at(g, document)
    initial = None if initial is None else initial.to(exact).mT[None]
    out, final = recurrence(C.to(x.dtype), B.to(x.dtype), (x * dt).to(x.dtype), g, None, initial, None, *UNSHARDED)[:2]
    out = out.to(exact) if skip is None else out + x.to(exact) * skip.view(x.shape[2], -1)
    out = out if gate is None else out * F.silu(gate)
    return (out, final[0].mT.contiguous()) if options.get("return_final_states") else out


def _mamba2_kernel(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, /, **options: Any) -> Any:
    result = _mamba2(x, dt, A, B, C, **options)
    if result is NotImplemented:
        return result
    return (result[0].to(x.dtype), result[1]) if isinstance(result, tuple) else result.to(x.dtype)


_MAMBA2_OPTIONS = ("D", "z", "dt_bias", "initial_states", "seq_idx", "dt_softplus", "dt_limit", "return_final_states")


def _selective_scan(function: Function) -> Function:
    """Mamba's state decays at another rate in each entry, so its own kernel runs, on a share of the channels."""
    x, dt = list(inspect.signature(function).parameters)[:2]
    terms = f"{x}: b d _s, {dt}: b d _s, A: d _, B: b _ _s, C: b _ _s, D: d, z: b d _s, delta_bias: d"
    scan = by_rule(function, f"{terms} -> b d _s, b d _")

    def stand_in(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, /, **options: Any) -> Any:
        return scan(x, dt, A, B, C, **options) if B.ndim == C.ndim == 3 else NotImplemented

    options = "D", "z", "delta_bias", "delta_softplus", "return_last_state"
    return matching(function, stand_in, options, ignored=("use_mambapy", "use_associative_scan"))


def _convolution(function: Function) -> Function:
    terms = "x: b _ s, weight: _ _, bias: _, seq_idx: b s -> b _ s"
    convolve = by_rule(function, terms, halo=lambda x, weight, **_: {"s": (int(weight.shape[1]) - 1, 0)})
    return matching(
        function, lambda x, weight, /, **more: convolve(x, weight, **more), ("bias", "seq_idx", "activation")
    )


def _unfused(function: Function) -> Function:
    """transformers takes None to mean that it should call the convolution and the scan apart."""
    return lambda *args, **kwargs: None


#: By the name of the kernel, what makes its stand-in.
_KERNELS: dict[str, Function] = {
    "chunk_gated_delta_rule": lambda function: matching(function, _delta_rule, _DELTA_OPTIONS, _IGNORED),
    "chunk_kda": lambda function: matching(function, _delta_rule, _DELTA_OPTIONS, _IGNORED),
    "mamba_chunk_scan_combined": lambda function: matching(function, _mamba2_kernel, _MAMBA2_OPTIONS, _IGNORED),
    "selective_scan_fn": _selective_scan,
    "causal_conv1d_fn": _convolution,
}
#: The same for the functions by which transformers' models reach those kernels, or else do without them.
_OF_TRANSFORMERS: dict[str, Function] = {
    "torch_chunk_gated_delta_rule": _KERNELS["chunk_gated_delta_rule"],
    "chunk_kimi_delta_attention": _KERNELS["chunk_kda"],
    "mamba2_chunk_scan": lambda function: matching(function, _mamba2, _MAMBA2_OPTIONS, _IGNORED),
    "mamba_selective_scan": _selective_scan,
    "mamba2_split_conv1d_scan_combined": _unfused,
    "mamba_inner_fn": _unfused,
}


def of_kernels(module: ModuleType) -> Iterator[tuple[Any, Function]]:
    for name, make in _KERNELS.items():
        if inspect.isfunction(function := vars(module).get(name)):
            yield function, make(function)


def of_transformers(module: ModuleType) -> Iterator[tuple[Any, Function]]:
    for name, make in _OF_TRANSFORMERS.items():
        function = vars(module).get(name)
        if isinstance(function, torch.nn.Module):  # the library `kernels` has wrapped it
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            yield function, make(function)
