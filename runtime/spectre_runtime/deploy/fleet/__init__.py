"""Finds, attaches and detaches drafters."""
