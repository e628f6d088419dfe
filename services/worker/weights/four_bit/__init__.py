"""Reading 4-bit checkpoints and pushes into the one layout of kernels/four_bit.py."""
