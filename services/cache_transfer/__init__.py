"""Celery tasks that move KV blocks between the device pool, host memory and a store."""
