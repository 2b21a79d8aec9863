"""Decisions about rounds: no I/O, no tensors."""
