"""Graph in, graph out. No pass communicates."""
