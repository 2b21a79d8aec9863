"""Drafts from text that the target has already seen."""
