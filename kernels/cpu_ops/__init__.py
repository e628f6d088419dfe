"""The ops as vectorised, threaded kernels for the CPU, which LLVM compiles for the processor.

No sum's order depends on the batch, on the cut into tasks or on the threads. So a token's bits
depend only on the weights and on the tokens before it.
"""
