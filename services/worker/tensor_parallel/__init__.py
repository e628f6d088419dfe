"""Tensor parallel: a worker as several processes, each with a shard of every layer."""
