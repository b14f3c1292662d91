"""What runs around a compiled graph, and the tensor subclasses that pass between graphs."""
