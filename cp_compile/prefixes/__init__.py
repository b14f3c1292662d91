"""Finds a batch's shared prefixes at each call, and has a second graph compute them once."""
