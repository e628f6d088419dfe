"""Admission, batching, blocks, the prefix cache and preemption, over plain integers."""
