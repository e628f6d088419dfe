"""Rings of buffers in shared memory, which one group of warps fills and others read, in Gluon.

A ring is (buffers, filled, emptied), with a barrier of each kind for every buffer. A turn counts a
ring's uses.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


@gluon.jit
def make_ring(
    TYPE: gl.constexpr, DEPTH: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    READERS: gl.constexpr = 1, WRITERS: gl.constexpr = 128,
):  # fmt: skip
    """Allocate a ring and its barriers. In `fill`, each copying thread counts as a writer."""
    buffers = gl.allocate_shared_memory(TYPE, [DEPTH, HEIGHT, WIDTH], gl.NVMMASharedLayout(128, 16))
    filled = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(DEPTH):
        mbarrier.init(filled.index(stage), WRITERS)
        mbarrier.init(emptied.index(stage), READERS)
    return buffers, filled, emptied


@gluon.jit
def reserve(ring, turn):
    """Wait until a turn's buffer is free, and return it."""
    DEPTH: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn % DEPTH), turn // DEPTH % 2 ^ 1)
    return ring[0].index(turn % DEPTH)


@gluon.jit
def fill(ring, turn, vectors, present):
    """Start copying vectors into a turn's buffer. Those that are not present become zeros."""
    column = gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, COPY_LAYOUT))[None, :]
    buffer = reserve(ring, turn)
    async_copy.async_copy_global_to_shared(buffer, vectors[:, None] + column, present[:, None])
    async_copy.mbarrier_arrive(ring[1].index(turn % ring[0].shape[0]), increment_count=False)


@gluon.jit
def take(ring, turn):
    """Wait until a turn's buffer is filled, and return it."""
    DEPTH: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % DEPTH), turn // DEPTH % 2)
    return ring[0].index(turn % DEPTH)


@gluon.jit
def give_back(ring, turn):
    """Signal that a reader is done with a turn's buffer."""
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))
