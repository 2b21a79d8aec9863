"""Questions that only SGLang or transformers can answer, each run as a process of its own."""
