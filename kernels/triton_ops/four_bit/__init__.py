"""Linear layers and experts whose weights are in 4 bits. kernels/four_bit.py has the layout."""
