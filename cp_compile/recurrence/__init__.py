"""Gated linear recurrences over a sharded sequence: Gated DeltaNet, KDA and Mamba-2. It knows no FX."""
