"""The draft sources, one folder each."""
