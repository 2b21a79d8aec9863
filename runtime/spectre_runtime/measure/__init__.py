"""Load generation, benchmarks and profiles."""
