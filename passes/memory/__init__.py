"""Keeps a language model's logits from ever existing in full."""
