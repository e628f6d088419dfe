"""Which grammars, adapters and images the worker holds. `index.py` is the way in."""
