"""The real planner and protocol, joined in memory, with made-up models, clock and link."""
