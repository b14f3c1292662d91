"""Layouts, placements and mask expressions: what the passes and the run time share."""
