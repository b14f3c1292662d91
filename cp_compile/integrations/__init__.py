"""Glue for other libraries: trainers, DDP, FSDP2 and device meshes."""
