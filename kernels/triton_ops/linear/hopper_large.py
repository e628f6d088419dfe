"""Linear layers of many tokens on Hopper, in Gluon. `hopper_tiles.py` has the terms.

Two or three groups of four warps each multiply 64 rows of a tile, and never wait for each other.
Beside two, one more warp keeps the rings full. Three need all the registers, so the last of them
does that too, while the others keep the tensor cores busy.

`feed` is (the weights' ring, the tokens' rings, `filled`, `emptied`, this program's turns, tokens).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor, numpy_type
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.hopper_tiles import (
    ROWS,
    await_products,
    count_turns,
    describe,
    describe_tokens,
    describe_weight,
    end_split,
    fetch_tokens,
    fetch_weights,
    find_place,
    load_bias,
    load_block_scales,
    load_scales,
    make_barriers,
    make_ring,
    matmul_sizes,
    multiply,
    store_result,
    to_result,
    zeros,
)
from sluice.kernels.triton_ops.linear.tuning import MatmulTile

BUFFERED = gl.constexpr(8192)  # elements of a group's result that wait in shared memory
SENT = gl.constexpr(64)  # tokens that one copy takes from there


@gluon.jit(do_not_specialize=["tokens"])
def _large_matmul(
    out, out_tiles, head, tail, weight, token_scales, scales, bias, tokens, product,
    STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """`out_tiles` describes `out`, if that is in 16 bits."""
    gdc_launch_dependents()
    weights = make_ring(weight, STAGES * product.GROUPS, ROWS)
    rings = (make_ring(head, STAGES, head.block_type.shape[0]),)  # type: tuple
    if tail is not None:
        rings += (make_ring(tail, STAGES, tail.block_type.shape[0]),)
    filled, emptied = make_barriers(STAGES, 1), make_barriers(STAGES, product.GROUPS)
    hopper.fence_async_shared()
    feed = weights, rings, filled, emptied, count_turns(tokens, product), tokens
    if product.GROUPS == 2:
        gl.warp_specialize(
            [
                (_compute, (feed, out, out_tiles, token_scales, scales, bias, product, 0)),
                (_compute, (feed, out, out_tiles, token_scales, scales, bias, product, 1)),
                (_keep_full, (feed, product)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (feed, out, out_tiles, token_scales, scales, bias, product, 0)),
                (_compute, (feed, out, out_tiles, token_scales, scales, bias, product, 1)),
                (_compute, (feed, out, out_tiles, token_scales, scales, bias, product, 2)),
            ],
            [4, 4],
            [168, 168],
        )


@gluon.jit
def _keep_full(feed, product):
    place = _fill(feed, product)
    for turn in range(feed[2].shape[0], feed[4]):
        place = _refill(feed, turn, place, product)


@gluon.jit
def _fill(feed, product):
    """Fill the rings, the weights' before the input exists. Gives the last turn's place."""
    weights, rings, filled, _emptied, turns, tokens = feed
    STAGES: gl.constexpr = filled.shape[0]
    for turn in range(gl.minimum(turns, STAGES)):
        place = find_place(turn, tokens, product)
        fetch_weights(weights, filled, turn, place, True, product, product.TOKENS)
    gdc_wait()
    for turn in range(gl.minimum(turns, STAGES)):
        fetch_tokens(rings, filled, turn, find_place(turn, tokens, product), True, product, STAGES)
    return find_place(STAGES - 1, tokens, product)


@gluon.jit
def _refill(feed, turn, place, product):
    """Fetch a turn once its stage is free. Takes the last turn's place, and gives its own."""
    weights, rings, filled, emptied, _turns, tokens = feed
    STAGES: gl.constexpr = filled.shape[0]
    if turn % product.TURNS == 0:
        place = find_place(turn, tokens, product)
    mbarrier.wait(emptied.index(turn % STAGES), turn // STAGES % 2 ^ 1)
    fetch_weights(weights, filled, turn, place, True, product, product.TOKENS)
    fetch_tokens(rings, filled, turn, place, True, product, STAGES)
    return place


@gluon.jit
def _compute(feed, out, out_tiles, token_scales, scales, bias, product, GROUP: gl.constexpr):
    """Multiply one group's rows of each tile, and store the results."""
    weights, rings, filled, emptied, turns, tokens = feed
    STAGES: gl.constexpr = filled.shape[0]
    TYPE: gl.constexpr = out.dtype.element_ty
    HEAD: gl.constexpr = rings[0][1].shape[1]
    if out_tiles is not None:
        out_ring = make_ring(out_tiles, BUFFERED // out_tiles.block_type.numel, SENT)
    if GROUP == 2:
        coming = _fill(feed, product)
    gdc_wait()
    for begun in range(0, turns, product.TURNS):
        token, rows, split = find_place(begun, tokens, product)
        places = (token, rows + GROUP, split), (token + HEAD, rows + GROUP, split)
        # The sum of two folds fits the result's type, in half of the registers.
        totals = zeros(rings, TYPE if product.FOLDS == 2 else gl.float32)
        for first in range(begun, begun + product.TURNS, product.STEPS):
            accs = zeros(rings)
            for turn in range(first, first + product.STEPS):
                stage = turn % STAGES
                own = weights[1].index(stage * product.GROUPS + GROUP)
                if product.SCALE_BLOCK:
                    block = split * product.STEPS + turn - begun
                    scale = load_block_scales(scales, accs[0], places[0], block, product)
                mbarrier.wait(filled.index(stage), turn // STAGES % 2)
                if product.SCALE_BLOCK:
                    parts = await_products(multiply(own, rings, stage, accs, False), 0)
                    accs = (accs[0] + parts[0] * scale,)
                else:
                    accs = await_products(multiply(own, rings, stage, accs), 1)
                mbarrier.arrive(emptied.index((turn + STAGES - 1) % STAGES), pred=turn > first)
                if GROUP == 2 and (turn > 0) & (turn - 1 + STAGES < turns):
                    coming = _refill(feed, turn - 1 + STAGES, coming, product)
            accs = await_products(accs, 0)
            mbarrier.arrive(emptied.index((first + product.STEPS - 1) % STAGES))
            folded, is_first = (), (first == begun) & (split == 0)  # type: tuple, gl.tensor
            for part in gl.static_range(len(accs)):
                acc, place = accs[part], places[part]
                factors = load_scales(token_scales, scales, acc, place, tokens, product)
                acc = end_split(acc, factors, load_bias(bias, acc, place, is_first, product))
                folded += (_fold(totals[part], acc, TYPE, product),)
            totals = folded
        for part in gl.static_range(len(totals)):
            result = to_result(totals[part], TYPE, product)
            if out_tiles is None:
                store_result(out, result, places[part], tokens, product)
            else:
                _send(out_ring, result, places[part])
    if out_tiles is not None:
        tma.store_wait(0)


@gluon.jit
def _fold(total, acc, TYPE: gl.constexpr, product):
    """Add a split to those before it, as `split_k.py` defines."""
    if product.FOLDS == 1:
        return acc
    else:
        return (total.to(gl.float32) + acc.to(TYPE).to(gl.float32)).to(total.dtype)


@gluon.jit
def _send(out_ring, result, place):
    """Store a result by TMA, in halves if it must, so that the next tile need not wait for it."""
    out, buffers = out_ring
    WIDTH: gl.constexpr = result.shape[1]
    HEIGHT: gl.constexpr = min(result.shape[0], BUFFERED // WIDTH)
    if result.shape[0] == HEIGHT:
        pieces = (result,)
    else:
        pieces = gl.split(result.reshape([2, HEIGHT, WIDTH]).permute([1, 2, 0]))
    for piece in gl.static_range(len(pieces)):
        tma.store_wait(0)
        buffers._reinterpret(out.dtype, [HEIGHT, WIDTH], buffers.layout).store(pieces[piece])
        hopper.fence_async_shared()
        for part in gl.static_range(HEIGHT // SENT):
            source = buffers.index(part)._reinterpret(out.dtype, out.block_type.shape, out.layout)
            corner = [place[2], place[0] + piece * HEIGHT + part * SENT, place[1] * WIDTH]
            tma.async_copy_shared_to_global(out, corner, source)


def large_matmul(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    token_scales: Tensor | None,
    linear: Linear,
    tile: MatmulTile,
) -> None:
    (tokens, outputs), rows, out_tiles = out.shape[-2:], linear.weight.shape[0], None
    if numpy_type(out).itemsize == 2:
        shape, strides = [tile.splits, tokens, outputs], [tokens * outputs, outputs, 1]
        out_tiles = describe(out, shape, strides, [1, SENT.value, ROWS.value * outputs // rows])
    launch(
        _large_matmul, (min(tile.count(tokens, rows), tile.programs),), out, out_tiles,
        *describe_tokens(x, tile), describe_weight(linear.weight, outputs, tile), token_scales,
        linear.scales, linear.bias, tokens, matmul_sizes(out, linear, tile), tile.stages,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
