"""Drafts from small models on other servers."""
