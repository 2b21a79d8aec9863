"""Load and memory of the cores and GPUs that workers run on."""
