"""Collectives, the ranks' agreement checks and the watchdog, with one state object for each process group."""
