"""Turns mask tensors into formulas, so that no S x S tensor is built."""
