"""The ops that models are written over, and the tensor runtime under them."""
