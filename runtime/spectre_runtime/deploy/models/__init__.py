"""Finding models and reading what they are, without loading them."""
