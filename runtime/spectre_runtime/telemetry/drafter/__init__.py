"""A drafter's own counters, snapshot and metrics."""
