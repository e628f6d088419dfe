"""What the prefill kernels for Hopper share: which program takes which tile, and the copying."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from sluice.kernels.triton_ops.attention.columns import (
    COUNT_TILES,
    TILE_FIRST_TOKEN,
    TILE_OFFSET,
    TILE_ROW,
    TILE_TOKENS,
    TILE_WIDTH,
)
from sluice.kernels.triton_ops.hopper_rings import COPY_LAYOUT, fill, take
from sluice.kernels.triton_ops.step.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH

HALF = gl.constexpr(64)  # queries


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
    row = gl.load(tile + TILE_ROW)
    first = gl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + gl.load(tile + TILE_OFFSET)
    count = gl.load(tile + TILE_TOKENS) * (
        exists & (gl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0)
    )
    return item % geometry.KV_HEADS, row, gl.load(tile + TILE_FIRST_TOKEN), first, count


@gluon.jit
def query_offsets(head, first_token, count, first_lane, geometry):
    lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, COPY_LAYOUT))
    offset = (first_token + lane // geometry.GROUP).to(gl.int64) * geometry.KV_HEADS + head
    offset = offset * geometry.GROUP + lane % geometry.GROUP
    return offset * geometry.WIDTH, lane // geometry.GROUP < count


@gluon.jit
def copy_tiles(sources, work, low, high, key_ring, value_ring, geometry):
    queries, keys, values, blocks = sources
    KEYS: gl.constexpr = key_ring[0].shape[1]
    tile_turn, turn = 0, 0
    for round in range(count_rounds(work, geometry)):
        head, row, first_token, first, count = find_tile(work, round, geometry)
        if count > 0:
            offset, present = query_offsets(head, first_token, count, 0, geometry)
            fill(low, tile_turn, queries + offset, present)
            offset, present = query_offsets(head, first_token, count, HALF, geometry)
            fill(high, tile_turn, queries + offset, present)
            tile_turn += 1
            table = blocks + row * geometry.ROW_BLOCKS
            for start in range(0, first + count, KEYS):
                position = start + gl.arange(0, KEYS, gl.SliceLayout(1, COPY_LAYOUT))
                known = position < first + count
                block = gl.load(table + position // geometry.BLOCK_SIZE, known, 0)
                within = head * geometry.BLOCK_SIZE + position % geometry.BLOCK_SIZE
                place = block.to(gl.int64) * geometry.BLOCK_STRIDE + within * geometry.WIDTH
                fill(key_ring, turn, keys + place, known)
                fill(value_ring, turn, values + place, known)
                turn += 1


@gluon.jit
def score_keys(q, key_ring, turn, SCORES: gl.constexpr):
    k = take(key_ring, turn).permute([1, 0])
    unset = gl.full([HALF, k.shape[1]], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, k, unset, use_acc=False, is_async=True)


@gluon.jit
def as_operand(weights, TYPE: gl.constexpr, ACC: gl.constexpr):
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, ACC, 2))
