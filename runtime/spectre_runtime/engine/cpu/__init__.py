"""SGLang on processors, with torch's own kernels."""
