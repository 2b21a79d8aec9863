"""Speculative serving on SGLang with another server as the drafter."""
