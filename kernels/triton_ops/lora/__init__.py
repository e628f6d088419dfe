"""LoRA: many adapters and the base model in one step. `adapters.py` is the way in."""
