"""Context parallelism as a ``torch.compile`` backend."""
