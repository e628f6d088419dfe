"""Traces and logs, for every service."""
