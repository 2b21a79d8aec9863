"""The spectre command."""
