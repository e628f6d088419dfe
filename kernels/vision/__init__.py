"""The ops of vision towers, on each framework's own kernels."""
