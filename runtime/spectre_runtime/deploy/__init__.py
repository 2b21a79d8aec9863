"""From settings to running servers."""
