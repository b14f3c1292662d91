"""Small models, written or configured as their users have them."""

import torch
import torch.nn.functional as F
from torch import nn


def causal_lm(family="Llama", **changes):
    import transformers  # slow to import, and most tests do without

    config = getattr(transformers, f"{family}Config")(
        **{
            "vocab_size": 24,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 4,
            "initializer_range": 0.3,
            "pad_token_id": None,
        }
        | changes
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


def tokens(length, batch=2, vocabulary=24):
    return torch.randint(vocabulary, (batch, length))


def packed_batch(lengths, vocabulary=24):
    """Documents of these lengths in one row, with positions that restart."""
    import transformers

    documents = [{"input_ids": tokens(length, 1, vocabulary)[0].tolist()} for length in lengths]
    return dict(transformers.DataCollatorWithFlattening()(documents))


class Block(nn.Module):
    def __init__(self, width, heads, causal=True):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norms[0](x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.projection(y.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    """Learned positions and a tied head, in the style of nanoGPT."""

    def __init__(self, vocabulary=24, width=16, heads=2, layers=2, context=160):
        super().__init__()
        self.embedding, self.position = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.embedding(ids) + self.position(torch.arange(ids.size(1), device=ids.device))
        logits = self.head(self.norm(self.blocks(x)))
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-100)


class Clipped(torch.autograd.Function):
    """Its backward pass is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)
