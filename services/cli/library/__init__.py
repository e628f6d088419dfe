"""Sluice as a Python library: vLLM's `LLM`, over a `sluice serve` of its own."""
