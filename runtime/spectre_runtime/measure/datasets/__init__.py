"""Reads the files of prompts and traces that users bring."""
