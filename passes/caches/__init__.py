"""Keeps the keys and values of earlier calls sharded, and where they are."""
