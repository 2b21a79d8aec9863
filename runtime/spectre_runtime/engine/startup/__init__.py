"""What a worker sets up as it starts."""
