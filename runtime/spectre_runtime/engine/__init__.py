"""The only package that imports sglang and torch."""
