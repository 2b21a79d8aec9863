"""Tables, plots and progress for the commands that measure."""
