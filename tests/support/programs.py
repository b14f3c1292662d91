"""Attention under masks, written as users write it."""

import functools

import torch
import torch.nn.functional as F

#: Each mask is a function of the indices, and of a row of data for each sequence of the batch.
MASKS = {
    "causal": lambda q, kv, data: kv <= q,
    "short window": lambda q, kv, data: (q - kv).abs() < 3,
    "long window": lambda q, kv, data: q - kv < 200,
    "chunks": lambda q, kv, data: q // 150 == kv // 150,
    "prefix": lambda q, kv, data: (kv <= q) | (kv < data["prefix"][:, None, None, None]),
    "left padding": lambda q, kv, data: data["left"][:, None, None, :],
    "right padding": lambda q, kv, data: data["right"][:, None, None, :],
    "documents": lambda q, kv, data: data["documents"][:, None, :, None] == data["documents"][:, None, None, :],
    "positions": lambda q, kv, data: q - kv <= data["positions"][:, None, :, None],
    "stripes": lambda q, kv, data: (q + kv) % 3 != 0,
    "dense": lambda q, kv, data: data["dense"],
}


def mask_data(length, batch=2):
    index, starts = torch.arange(length), torch.rand(batch, length) < 3 / length
    return {
        "prefix": torch.randint(length, (batch,)),
        "left": index >= torch.randint(length, (batch, 1)),
        "right": index <= torch.randint(length, (batch, 1)),
        "documents": starts.cumsum(1),
        "positions": index - (index * starts).cummax(1).values,
        "dense": (torch.rand(length, length) < 0.7) & (index[:, None] // 128 != index // 128 + 1),
    }


def masked_attention(names, form="bool", alibi=False):
    def program(q, k, v, data):
        index = torch.arange(q.shape[2], device=q.device)
        mask = functools.reduce(torch.logical_and, [MASKS[name](index[:, None], index, data) for name in names])
        mask = mask.expand(q.shape[0], 1, len(index), len(index))
        bias = (
            0.05 * torch.arange(1, q.shape[1] + 1, device=q.device)[:, None, None] * -(index[:, None] - index).abs()
            if alibi
            else 0
        )
        if form == "bool" and not alibi:
            return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        if form != "finfo":
            return F.scaled_dot_product_attention(
                q, k, v, torch.where(mask, bias, -torch.inf).to(q.dtype), enable_gqa=True
            )
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        return (q @ k.mT * 0.3 + bias + (~mask) * torch.finfo(q.dtype).min).softmax(-1) @ v

    return program
