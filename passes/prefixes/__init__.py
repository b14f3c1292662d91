"""Rewrites a batch to one row of its distinct tokens, wherever that provably changes no result."""
