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


def ring(q, k, v, upstream):
    """Causal attention, forward and backward."""
    group = dist.group.WORLD
    if q.is_cuda:
        forward, backward = (
            aten._scaled_dot_product_flash_attention,
            aten._scaled_dot_product_flash_attention_backward,
        )
    else:
        forward, backward = aten._scaled_dot_product_flash_attention_for_cpu, _cpu_backward
    out, lse, *rest = theirs._templated_ring_attention(group, 2, forward, q, k, v, is_causal=True)
    names = "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"
    extra = dict(zip(names, rest), dropout_p=0.0) if rest else {}
    grads = theirs._templated_ring_attention_backward(
        group, 2, backward, upstream, "grad_out", q, k, v, out, lse, True, **extra
    )
    return out, *grads[:3]


def _all_gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts, 2)


def _gathered_positions(length, device):
    return torch.cat([positions(length, rank, device) for rank in range(dist.get_world_size())])


def masked(visible, length, device):
    """All-gathered K and V, and SDPA under this rank's rows of the mask. Building the mask is not timed."""
    mask = visible(positions(length, dist.get_rank(), device)[:, None], _gathered_positions(length, device))

    def run(q, k, v, upstream):
        tensors = [x.requires_grad_() for x in (q.detach(), _all_gather(k), _all_gather(v))]
        out = F.scaled_dot_product_attention(*tensors, mask)
        dq, *shared = torch.autograd.grad(out, tensors, upstream)
        totals = []
        for grad in shared:  # a reduce-scatter, in the form that is faster on gloo
            parts = torch.stack(grad.chunk(dist.get_world_size(), 2))
            dist.all_to_all_single(received := torch.empty_like(parts), parts)
            totals.append(received.sum(0))
        return out, dq, *totals

    return run


def flex(visible, length, device):
    """All-gathered K and V, and compiled flex attention under this rank's rows of the block mask. Forward only."""
    rows, columns = positions(length, dist.get_rank(), device), _gathered_positions(length, device)
    blocks = create_block_mask(lambda b, h, q, kv: visible(rows[q], columns[kv]), None, None, len(rows), length, device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, _all_gather(k), _all_gather(v), block_mask=blocks)
