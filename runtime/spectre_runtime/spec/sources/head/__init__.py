"""Drafts from a trained head, or a small model, in the target's own process."""
