"""Chooses each round's sources, kind and width from measured costs and acceptance."""
