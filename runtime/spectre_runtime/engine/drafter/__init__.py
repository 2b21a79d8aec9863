"""Drafting inside an ordinary SGLang server."""
