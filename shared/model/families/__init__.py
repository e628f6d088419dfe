"""The model families that Sluice serves, a file each: its config, its layer and its tensor names.

To add one, declare a `Family` in a file here and list it in `registry.py`.
"""
