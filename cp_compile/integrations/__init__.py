"""Glue for other libraries: DDP, FSDP2 and device meshes."""
