"""The gated activation, silu(gate) * up, which the matmuls fuse into their epilogue."""

import triton
import triton.language as tl


@triton.jit
def silu_times(gate, up):
    return gate * tl.sigmoid(gate) * up
