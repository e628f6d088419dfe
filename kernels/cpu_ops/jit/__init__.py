"""The CPU's kernel compiler: a small vector language over llvmlite, and its thread pool."""
