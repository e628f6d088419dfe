"""The small kernels of a step: its inputs, norms, activations and new tokens."""
