"""Continuous batching: the request queue, and the plan of each step."""
