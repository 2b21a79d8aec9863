"""Named to SGLang as a model package, which puts off its import of some two hundred others."""
