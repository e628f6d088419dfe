"""The back ends that a worker computes on: Triton, the CPU's kernels, or the Paddle reference."""
