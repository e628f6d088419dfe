"""Paged attention: prefill, decode, and cascade attention over shared prefixes."""
