"""The target as an SGLang speculative worker."""
