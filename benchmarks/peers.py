"""PyTorch's own context-parallel attention. Each function takes and returns one rank's shards."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.experimental._context_parallel import _attention as theirs
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

aten = torch.ops.aten


def positions(length, rank, device):
    """Head-tail balancing. `length` must divide by twice the number of ranks."""
    chunks = torch.arange(length, device=device).chunk(2 * dist.get_world_size())
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def _cpu_backward(grad_out, query, key, value, out, logsumexp, is_causal):
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return op(grad_out, query, key, value, out, logsumexp, 0.0, is_causal)


class Ring(torch.autograd.Function):
    """Causal attention. PyTorch's public wrapper dispatches to these two functions, but only for its CUDA ops."""

    @staticmethod
    def forward(ctx, q, k, v):
        op = aten._scaled_dot_product_flash_attention if q.is_cuda else aten._scaled_dot_product_flash_attention_for_cpu
        out, lse, *rest = theirs._templated_ring_attention(dist.group.WORLD, 2, op, q, k, v, is_causal=True)
        names = "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"
        ctx.extra = dict(zip(names, rest), dropout_p=0.0) if rest else {}
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        op = aten._scaled_dot_product_flash_attention_backward if grad.is_cuda else _cpu_backward
        arguments = dist.group.WORLD, 2, op, grad, "grad_out", *ctx.saved_tensors, True
        return theirs._templated_ring_attention_backward(*arguments, **ctx.extra)[:3]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx, grad):
        """A reduce-scatter, in the form that is faster on gloo."""
        parts = torch.stack(grad.chunk(dist.get_world_size(), 2)).contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts)
        return received.sum(0)


def _gathered_positions(length, device):
    return torch.cat([positions(length, rank, device) for rank in range(dist.get_world_size())])


def masked(visible, length, device):
    """All-gathered K and V, and SDPA under this rank's rows of the mask. Building the mask is not timed."""
    mask = visible(positions(length, dist.get_rank(), device)[:, None], _gathered_positions(length, device))
    return lambda q, k, v: F.scaled_dot_product_attention(q, *map(_AllGather.apply, (k, v)), mask, enable_gqa=True)


def flex(visible, length, device):
    """All-gathered K and V, and compiled flex attention under this rank's rows of the block mask. Forward only."""
    rows, columns = positions(length, dist.get_rank(), device), _gathered_positions(length, device)
    blocks = create_block_mask(lambda b, h, q, kv: visible(rows[q], columns[kv]), None, None, len(rows), length, device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, *map(_AllGather.apply, (k, v)), block_mask=blocks)
