"""Attention over shards: plans, schedules and the tile loop. Knows no FX."""
