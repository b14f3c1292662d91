"""The model and the data that the examples for trainers share."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))


def counting_rows(rows, length):
    """Each counts by sevens."""
    return (torch.arange(rows)[:, None] + 7 * torch.arange(length)) % 64
