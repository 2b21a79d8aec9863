"""Turns the calls that would end an SGLang server into errors."""
