"""The ops as Triton kernels. One file a kernel, with its launcher."""
