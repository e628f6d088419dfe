"""The work of `hopper_prefill.py`: which program takes which tile, and the copying."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_TILES,
    TILE_WIDTH,
)
from sluice.kernels.triton_ops.attention.inner_loop import is_between, pool_offsets, window_start
from sluice.kernels.triton_ops.attention.prefill import read_tile
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, fill

HALF = gl.constexpr(64)  # queries
WIDEST = gl.constexpr(256)  # the columns of a result that fit in a group of warps' registers


@gluon.jit
def count_rounds(work, geometry):
    return gl.cdiv(gl.load(work[1] + COUNT_TILES) * geometry.KV_HEADS, gl.num_programs(0))


@gluon.jit
def find_tile(work, round, geometry):
    """Find this program's tile in a round: KV head, row, first token, first position and count.

    Tiles come longest first, so the programs take them back and forth, to end together.
    """
    rows, counts, tiles = work
    programs = gl.num_programs(0)
    item = round * programs + gl.where(
        round % 2 == 1, programs - 1 - gl.program_id(0), gl.program_id(0)
    )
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
            table = blocks + row * geometry.ROW_BLOCKS
            earliest = window_start(first, geometry)
            for start in range(earliest // KEYS * KEYS, first + count, KEYS):
                lane = gl.arange(0, KEYS, gl.SliceLayout(1, COPY_LAYOUT))
                known = is_between(lane, earliest - start, first + count - start, geometry)
                place = pool_offsets(table, head, start, lane, known, geometry)
                fill(key_ring, turn, keys + place, known)
                for half in gl.static_range(len(value_rings)):
                    fill(value_rings[half], turn, values + place + half * WIDEST, known)
                turn += 1
