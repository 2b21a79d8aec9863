"""From settings to the workers' command lines, before any weights load."""
