"""Decides which tensors are sharded along the sequence, and rewrites the graph to one rank's shapes."""
