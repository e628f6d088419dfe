"""Linear layers: matmuls in 16 bits and FP8, with split-K."""
