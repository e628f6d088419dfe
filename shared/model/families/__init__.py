"""The model families that Sluice serves, a file each, with their config.json's keys and defaults.

To add a model, declare a `Family` in a file here and list it in `registry.py`.
"""
