"""Drafters, which guess the next tokens of rows. `step/drafter.py` has their interface."""
