"""The functions of SGLang's that spectre hooks, and the check that they exist."""
