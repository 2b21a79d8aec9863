"""Rounds as the target runs them, given a link and a clock: no sockets, no tensors."""
