"""The draft protocol's messages and both of its ends: no I/O, no tensors."""
