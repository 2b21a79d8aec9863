"""The panels. Each is a function from a view, a width and a height to a body."""
