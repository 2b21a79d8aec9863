"""Speculation on the host: what each round drafts and verifies. No I/O and no tensors."""
