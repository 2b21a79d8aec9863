"""What runs in a worker's HTTP process: spectre's routes, and the checks of requests."""
