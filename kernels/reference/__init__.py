"""The reference form of every op, in plain Paddle and NumPy. The kernels must agree with it."""
