"""Runs the scheduler's plans on a device: weights, row state, the KV pool and graphs."""
