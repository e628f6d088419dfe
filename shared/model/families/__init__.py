"""The model families that Sluice serves."""
