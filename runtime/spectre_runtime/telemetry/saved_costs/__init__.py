"""Costs that one start measures and a later start reuses."""
