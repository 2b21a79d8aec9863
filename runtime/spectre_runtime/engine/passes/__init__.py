"""Forward passes of our own, for the target and the drafter alike."""
