"""For the kernels in Gluon: which program takes which tile, and the copying into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.columns import COUNT_TILES, TILE_WIDTH
from sluice.kernels.triton_ops.attention.inner_loop import is_between, pool_offsets, window_start
from sluice.kernels.triton_ops.attention.prefill import read_tile
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, fill, make_ring, take
from sluice.kernels.triton_ops.launch import await_inputs

HALF = gl.constexpr(64)  # queries
WIDEST = gl.constexpr(256)  # the columns of a result that fit in a group of warps' registers
OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def in_round(round, AXIS: gl.constexpr):
    """Number this program's item. They come longest first, so programs go back and forth."""
    program, programs = gl.program_id(AXIS), gl.num_programs(AXIS)
    return round * programs + gl.where(round % 2 == 1, programs - 1 - program, program)


@gluon.jit
def count_rounds(work, geometry):
    return gl.cdiv(gl.load(work[1] + COUNT_TILES) * geometry.KV_HEADS, gl.num_programs(0))


@gluon.jit
def find_tile(work, round, geometry):
    """Find this program's tile in a round: KV head, row, first token, first position and count."""
    rows, counts, tiles = work
    item = in_round(round, 0)
    exists = item // geometry.KV_HEADS < gl.load(counts + COUNT_TILES)
    tile = tiles + gl.where(exists, item // geometry.KV_HEADS, 0) * TILE_WIDTH
    row, first_token, first, count = read_tile(tile, rows)
    return item % geometry.KV_HEADS, row, first_token, first, count * exists


@gluon.jit
def query_offsets(head, first_token, count, first_lane, geometry):
    lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, COPY_LAYOUT))
    offset = (first_token + lane // geometry.GROUP).to(gl.int64) * geometry.KV_HEADS + head
    offset = offset * geometry.GROUP + lane % geometry.GROUP
    return offset * geometry.WIDTH, lane // geometry.GROUP < count


@gluon.jit
def copy_tiles(sources, work, query_rings, key_ring, value_rings, geometry):
    """Fill the rings. Two rings of queries take half a tile each, and of values half the width."""
    queries, keys, values, blocks = sources
    KEYS: gl.constexpr = key_ring[0].shape[1]
    tile_turn, turn = 0, 0
    for round in range(count_rounds(work, geometry)):
        head, row, first_token, first, count = find_tile(work, round, geometry)
        if count > 0:
            for half in gl.static_range(len(query_rings)):
                offset, present = query_offsets(head, first_token, count, half * HALF, geometry)
                fill(query_rings[half], tile_turn, queries + offset, present)
            tile_turn += 1
            table = blocks + row * geometry.row_blocks
            earliest = window_start(first, geometry)
            for start in range(earliest // KEYS * KEYS, first + count, KEYS):
                lane = gl.arange(0, KEYS, gl.SliceLayout(1, COPY_LAYOUT))
                known = is_between(lane, earliest - start, first + count - start, geometry)
                place = pool_offsets(table, head, start, lane, known, geometry)
                fill(key_ring, turn, keys + place, known)
                for half in gl.static_range(len(value_rings)):
                    fill(value_rings[half], turn, values + place + half * WIDEST, known)
                turn += 1


@gluon.jit
def make_rings(keys, geometry, DEPTH: gl.constexpr):
    """Make the rings of keys and of values for `copy_range`. FP8 is kept in pairs."""
    IN_FP8: gl.constexpr = keys.dtype.element_ty.is_fp8()
    TYPE: gl.constexpr = gl.int16 if IN_FP8 else keys.dtype.element_ty
    WIDTH: gl.constexpr = geometry.WIDTH // 2 if IN_FP8 else geometry.WIDTH
    KEYS: gl.constexpr = geometry.KEYS
    return make_ring(TYPE, DEPTH, KEYS, WIDTH), make_ring(TYPE, DEPTH, KEYS, WIDTH)


@gluon.jit
def copy_range(rings, turn, keys, values, blocks, span, geometry, OVERLAP: gl.constexpr):
    """Copy the tiles from `start` to `end`, less the keys before `earliest`. Gives the next turn.

    The keys before `settled` are from earlier steps, so they need not wait for earlier kernels.
    """
    earliest, start, end, settled = span
    POINTER: gl.constexpr = gl.pointer_type(rings[0][0].dtype)
    lane = gl.arange(0, geometry.KEYS, gl.SliceLayout(1, COPY_LAYOUT))
    for first in range(start, end, geometry.KEYS):
        known = is_between(lane, earliest - first, end - first, geometry)
        place = pool_offsets(blocks, gl.program_id(0), first, lane, known, geometry)
        if first + geometry.KEYS > settled:
            await_inputs(OVERLAP)
        fill(rings[0], turn, (keys + place).to(POINTER), known)
        fill(rings[1], turn, (values + place).to(POINTER), known)
        turn += 1
    return turn


@gluon.jit
def operand_buffers(queries, rings, QUERIES: gl.constexpr, geometry):
    """Allocate a buffer for queries, and one that `take_operand` uses only to widen FP8 into."""
    TYPE: gl.constexpr = gl.float16 if rings[0][0].dtype.is_int() else queries.dtype.element_ty
    q = gl.allocate_shared_memory(TYPE, [QUERIES, geometry.WIDTH], OPERAND_LAYOUT)
    if rings[0][0].dtype.is_int():
        return q, gl.allocate_shared_memory(TYPE, [geometry.KEYS, geometry.WIDTH], OPERAND_LAYOUT)
    else:
        return q, q


@gluon.jit
def take_operand(ring, turn, wide):
    """Wait for a turn's keys or values, and return them in 16 bits."""
    if ring[0].dtype.is_int():
        pairs = take(ring, turn).load(COPY_LAYOUT)
        widened = gl.inline_asm_elementwise(
            "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [pairs], gl.int32, True, 1
        )
        gl.thread_barrier()  # another warp's product may still be reading the buffer
        publish(wide._reinterpret(gl.int32, pairs.shape, gl.NVMMASharedLayout(128, 32)), widened)
        return wide
    else:
        return take(ring, turn)


@gluon.jit
def publish(buffer, operand):
    """Put an operand where the tensor cores read it."""
    buffer.store(operand)
    hopper.fence_async_shared()
    gl.thread_barrier()
