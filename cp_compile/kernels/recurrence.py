"""A gated linear recurrence over one block of tokens, from a given state. Autograd can differentiate it.

With a state S of keys by values, each token does this, and without `beta` it writes its value as it is:

    S = exp(g) * S
    S = S + outer(k, beta * (v - k @ S))
    out = q @ S
"""

import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


class Tokens(NamedTuple):
    """Each is ``(batch, tokens, heads, width)``. Neighbouring heads may share one of `q` and `k`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # of width 1, or the keys'
    beta: Tensor | None  # of width 1


def recur(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, which is ``(batch, heads, key width, value width)``."""
    return (_with_fla if tokens.beta is not None and can_use_fla(tokens.v) else _by_chunks)(tokens, state)


def can_use_fla(v: Tensor) -> bool:
    return "fla" in sys.modules and v.is_cuda and v.element_size() == 2


def _with_fla(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's kernels for the delta rule."""
    from fla import ops

    q, k, v, g, beta = tokens
    assert beta is not None
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    options = {"scale": 1.0, "initial_state": state, "output_final_state": True}
    kernel = ops.chunk_gated_delta_rule if g.shape[3] == 1 else ops.chunk_kda
    return kernel(q, k, v, g=g.squeeze(3), beta=beta.squeeze(3), **options)


def _by_chunks(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """Within a chunk, tokens meet in matrix products. Only the state goes from chunk to chunk."""
    length, groups, dtype = tokens.q.shape[1], tokens.q.shape[2], state.dtype

    def chunked(x: Tensor, dtype: torch.dtype = dtype) -> Tensor:
        """``(chunks, batch, groups, heads in a group, tokens, width)``."""
        x = F.pad(x, (0, 0, 0, 0, 0, -length % CHUNK)) if length % CHUNK else x
        return x.unflatten(2, (groups, -1)).unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 4, 2, 5).to(dtype).contiguous()

    q, k, written = map(chunked, tokens[:3])
    log_decay = chunked(tokens.g, torch.float64).cumsum(-2)  # its differences must survive a gate that resets the state
    since_start = log_decay.to(dtype).exp()
    until_end = (log_decay[..., -1:, :] - log_decay).to(dtype).exp()
    scores, *overlaps = _decayed_products([q] if tokens.beta is None else [q, k], k, log_decay)

    erased = [None] * len(written)
    if tokens.beta is not None:  # what a token writes depends on what those before it in the chunk wrote
        beta, identity = chunked(tokens.beta), torch.eye(CHUNK, dtype=dtype, device=q.device)
        inverse = torch.linalg.solve_triangular(beta * overlaps[0], identity, upper=False, unitriangular=True) * beta.mT
        written, erased = inverse @ written, inverse @ (k * since_start)

    state, states, updates = state.unflatten(1, (groups, -1)), [], []
    for update, eraser, keys, decay in zip(written, erased, (k * until_end).mT, since_start[..., -1:, :].mT):
        states.append(state)
        updates.append(update if eraser is None else update - eraser @ state)
        state = torch.addcmul(keys @ updates[-1], decay, state)
    out = (q * since_start) @ torch.stack(states) + scores @ torch.stack(updates)
    return out.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :length], state.flatten(1, 2)


def _decayed_products(readers: list[Tensor], k: Tensor, log_decay: Tensor) -> list[Tensor]:
    """For each reader, the lower triangle of ``reader[i] @ k[j]``, decayed from token j to token i."""
    if log_decay.shape[-1] > 1:
        return list(_decayed_by_channel(torch.stack(readers), k, log_decay))
    is_future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=k.device).triu(1)
    decay = (log_decay - log_decay.mT).to(k.dtype).masked_fill(is_future, -torch.inf).exp()
    return [x @ k.mT * decay for x in readers]


def _decayed_by_channel(x: Tensor, k: Tensor, log_decay: Tensor) -> Tensor:
    """Between the two halves, decays factor at the middle, so that none of the factors exceeds 1."""
    half = k.shape[-2] // 2
    if not half:
        return (x * k).sum(-1, keepdim=True).expand(len(x), *log_decay.shape[:-1], 1)
    x, k, log_decay = (each.unflatten(-2, (2, half)) for each in (x, k, log_decay))
    first, second = _decayed_by_channel(x, k, log_decay).unbind(-3)
    early, late = log_decay.unbind(-3)
    middle = early[..., -1:, :]
    readers = x.select(-3, 1) * (late - middle).to(k.dtype).exp()
    keys = k.select(-3, 0) * (middle - early).to(k.dtype).exp()
    return torch.cat([F.pad(first, (0, half)), torch.cat([readers @ keys.mT, second], -1)], -2)
