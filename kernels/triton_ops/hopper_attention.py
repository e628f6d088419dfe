"""`prefill_attention` for Hopper, in Gluon, after FlashAttention 3's schedule.

A program stays on its processor and takes many tiles. One group of warps only copies queries, keys
and values into shared memory. Two more take half of a tile's queries each, and work out the softmax
of one tile of keys while the tensor cores still multiply the values of the one before.

A ring is (buffers, filled, emptied), with a barrier of each kind for every buffer. A turn counts a
ring's uses.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from sluice.kernels.triton_ops.attend import NO_SCORE
from sluice.kernels.triton_ops.columns import ROW_COMPUTED, ROW_DONE, ROW_WIDTH
from sluice.kernels.triton_ops.launch import await_inputs

HALF = gl.constexpr(64)  # queries
DEPTH = gl.constexpr(2)  # buffers in a ring
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


@gluon.jit
def hopper_attention(
    out, queries, keys, values, rows, blocks, counts, tiles, geometry,
    QUERIES: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    gl.static_assert(QUERIES == 2 * HALF)
    TYPE: gl.constexpr = queries.dtype.element_ty
    low, high = _ring(TYPE, HALF, 1, geometry), _ring(TYPE, HALF, 1, geometry)
    key_ring, value_ring = _ring(TYPE, KEYS, 2, geometry), _ring(TYPE, KEYS, 2, geometry)
    work, sources = (rows, counts, tiles), (queries, keys, values, blocks)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_compute, (out, work, low, key_ring, value_ring, geometry, gl.to_tensor(0))),
            (_compute, (out, work, high, key_ring, value_ring, geometry, gl.to_tensor(HALF))),
            (_copy, (sources, work, low, high, key_ring, value_ring, geometry)),
        ],
        [4, 4],
        [224, 56],
    )


@gluon.jit
def _ring(TYPE: gl.constexpr, HEIGHT: gl.constexpr, READERS: gl.constexpr, geometry):
    shared: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    buffers = gl.allocate_shared_memory(TYPE, [DEPTH, HEIGHT, geometry.WIDTH], shared)
    filled = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(filled.index(slot), 128)  # each copying thread arrives
        mbarrier.init(emptied.index(slot), READERS)
    return buffers, filled, emptied


@gluon.jit
def _fill(ring, turn, lines, present):
    column = gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, LINES))[None, :]
    mbarrier.wait(ring[2].index(turn % DEPTH), turn // DEPTH % 2 ^ 1)
    async_copy.async_copy_global_to_shared(
        ring[0].index(turn % DEPTH), lines[:, None] + column, present[:, None]
    )
    async_copy.mbarrier_arrive(ring[1].index(turn % DEPTH), increment_count=False)


@gluon.jit
def _take(ring, turn):
    mbarrier.wait(ring[1].index(turn % DEPTH), turn // DEPTH % 2)
    return ring[0].index(turn % DEPTH)


@gluon.jit
def _give_back(ring, turn):
    mbarrier.arrive(ring[2].index(turn % DEPTH))


@gluon.jit
def _rounds(work, geometry):
    return gl.cdiv(gl.load(work[1]) * geometry.KV_HEADS, gl.num_programs(0))


@gluon.jit
def _tile(work, round, geometry):
    """Tiles come longest first, so the programs take them back and forth, to end together."""
    rows, counts, tiles = work
    programs = gl.num_programs(0)
    item = round * programs + gl.where(
        round % 2 == 1, programs - 1 - gl.program_id(0), gl.program_id(0)
    )
    exists = item // geometry.KV_HEADS < gl.load(counts)
    tile = tiles + 4 * gl.where(exists, item // geometry.KV_HEADS, 0)
    row = gl.load(tile)
    first = gl.load(rows + row * ROW_WIDTH + ROW_COMPUTED) + gl.load(tile + 2)
    count = gl.load(tile + 3) * (exists & (gl.load(rows + row * ROW_WIDTH + ROW_DONE) == 0))
    return item % geometry.KV_HEADS, row, gl.load(tile + 1), first, count


@gluon.jit
def _query_lines(head, first_token, count, first_lane, geometry):
    lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, LINES))
    line = (first_token + lane // geometry.GROUP).to(gl.int64) * geometry.KV_HEADS + head
    line = line * geometry.GROUP + lane % geometry.GROUP
    return line * geometry.WIDTH, lane // geometry.GROUP < count


@gluon.jit
def _copy(sources, work, low, high, key_ring, value_ring, geometry):
    queries, keys, values, blocks = sources
    KEYS: gl.constexpr = key_ring[0].shape[1]
    tile_turn, turn = 0, 0
    for round in range(_rounds(work, geometry)):
        head, row, first_token, first, count = _tile(work, round, geometry)
        if count > 0:
            line, present = _query_lines(head, first_token, count, 0, geometry)
            _fill(low, tile_turn, queries + line, present)
            line, present = _query_lines(head, first_token, count, HALF, geometry)
            _fill(high, tile_turn, queries + line, present)
            tile_turn += 1
            table = blocks + row * geometry.ROW_BLOCKS
            for start in range(0, first + count, KEYS):
                position = start + gl.arange(0, KEYS, gl.SliceLayout(1, LINES))
                known = position < first + count
                block = gl.load(table + position // geometry.BLOCK_SIZE, known, 0)
                within = head * geometry.BLOCK_SIZE + position % geometry.BLOCK_SIZE
                place = block.to(gl.int64) * geometry.BLOCK_STRIDE + within * geometry.WIDTH
                _fill(key_ring, turn, keys + place, known)
                _fill(value_ring, turn, values + place, known)
                turn += 1


@gluon.jit
def _compute(out, work, query_ring, key_ring, value_ring, geometry, first_lane):
    KEYS: gl.constexpr = key_ring[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, geometry.WIDTH, 16])
    rings = key_ring, value_ring
    tile_turn, turn = 0, 0
    for round in range(_rounds(work, geometry)):
        head, _row, first_token, first, count = _tile(work, round, geometry)
        if count > 0:
            lane = first_lane + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
            last_seen = first + lane // geometry.GROUP
            q = _take(query_ring, tile_turn)
            scores = hopper.warpgroup_mma_wait(0, [_score(q, key_ring, turn, SCORES)])
            _give_back(key_ring, turn)
            best = gl.full([HALF], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
            weights, best, total, _ = _weigh(
                scores, best, gl.zeros_like(best), last_seen, geometry, True
            )
            _take(value_ring, turn)
            mixed = gl.zeros([HALF, geometry.WIDTH], gl.float32, MIXED)
            state = mixed, _operand(weights, q.dtype, MIXED), best, total
            seen_by_all = gl.maximum(first // KEYS, 1) * KEYS
            for _start in range(KEYS, seen_by_all, KEYS):
                turn += 1
                state = _attend(state, q, rings, turn, last_seen, geometry, False)
            for start in range(seen_by_all, first + count, KEYS):
                turn += 1
                state = _attend(state, q, rings, turn, last_seen - start, geometry, True)
            _give_back(query_ring, tile_turn)
            mixed = hopper.warpgroup_mma(state[1], _take(value_ring, turn), state[0])
            _give_back(value_ring, turn)
            tile_turn, turn = tile_turn + 1, turn + 1

            mixed *= gl.convert_layout(1 / state[3], gl.SliceLayout(1, MIXED))[:, None]
            line, present = _query_lines(head, first_token, count, first_lane, geometry)
            column = gl.arange(0, geometry.WIDTH, gl.SliceLayout(0, LINES))[None, :]
            result = gl.convert_layout(mixed.to(q.dtype), LINES)
            gl.store(out + line[:, None] + column, result, present[:, None])


@gluon.jit
def _attend(state, q, rings, turn, last_seen, geometry, MASKED: gl.constexpr):
    """Score this turn's keys, and mix in the values of the turn before."""
    mixed, earlier, best, total = state
    MIXED: gl.constexpr = mixed.type.layout
    SCORES: gl.constexpr = best.type.layout.parent
    scores = _score(q, rings[0], turn, SCORES)
    v = rings[1][0].index((turn - 1) % DEPTH)
    mixing = hopper.warpgroup_mma(earlier, v, mixed, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, [scores])
    _give_back(rings[0], turn)
    weights, best, total, fade = _weigh(scores, best, total, last_seen, geometry, MASKED)
    # These two waits keep the assembler from moving the third above the softmax.
    weights, total = hopper.warpgroup_mma_wait(1, [weights, total])
    _take(rings[1], turn)
    mixed, _ = hopper.warpgroup_mma_wait(0, [mixing, earlier])
    _give_back(rings[1], turn - 1)
    mixed *= gl.convert_layout(fade, gl.SliceLayout(1, MIXED))[:, None]
    return mixed, _operand(weights, q.dtype, MIXED), best, total


@gluon.jit
def _score(q, key_ring, turn, SCORES: gl.constexpr):
    k = _take(key_ring, turn).permute([1, 0])
    unset = gl.full([HALF, k.shape[1]], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, k, unset, use_acc=False, is_async=True)


@gluon.jit
def _weigh(scores, best, total, last_seen, geometry, MASKED: gl.constexpr):
    if MASKED:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * geometry.SCALE)
    weights = gl.exp2(scores * geometry.SCALE - new_best[:, None])
    fade = gl.exp2(best - new_best)
    return weights, new_best, total * fade + gl.sum(weights, 1), fade


@gluon.jit
def _operand(weights, TYPE: gl.constexpr, MIXED: gl.constexpr):
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, MIXED, 2))
