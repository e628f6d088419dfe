"""What both 4-bit matmuls do around their inner loop: find their tile, and finish its sums.

A tile is some tokens of one expert, or of a dense layer, times some rows of the weight.

    tiles   None for a dense layer. For experts [tiles, 3]: the expert, the first row of x, how many
    pairs   the (token, choice) pair in each row of x, which `sort.py` has sorted by expert

A lone token has no `pairs`, and its `tiles` only lists its experts. Sums are [rows, tokens]. With
GATED, each 8 rows of the gate are followed by those of `up`, so that one thread holds both.
The callers make the ranges, as Gluon's need a layout.
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.linear.epilogue import activate


@triton.jit
def place_of(work, token_tiles, row_tiles, splits, BAND: tl.constexpr):
    """Find the tile of tokens, the tile of rows and the split that have this number.

    BAND tiles of tokens go through the weight together, to share the L2 cache.
    """
    split, work = work % splits, work // splits
    first, within = work // (BAND * row_tiles) * BAND, work % (BAND * row_tiles)
    size = 1 if BAND == 1 else tl.minimum(token_tiles - first, BAND)
    return first + within % size, within // size, split


@triton.jit
def find_tile(tiles, pairs, tokens, tile, TOKENS: tl.constexpr):
    """Return a tile's expert, its first row among the tokens or pairs, and how many it has."""
    if tiles is None:
        return 0, tile * TOKENS, tokens - tile * TOKENS
    elif pairs is None:
        return tl.load(tiles + tile), tile, 1
    else:
        tiles += 3 * tile
        return tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)


@triton.jit
def weight_rows(lane, expert, outputs, GATED: tl.constexpr):
    """Find the weight's row for each of an expert's lanes. Spare lanes repeat its last."""
    if GATED:
        output = tl.minimum(lane // 16 * 8 + lane % 8, outputs - 1)
        return (2 * expert + lane // 8 % 2) * outputs + output
    else:
        return expert * outputs + tl.minimum(lane, outputs - 1)


@triton.jit
def load_terms(factors, bias, row, is_first):
    """Load what multiplies and what shifts a split's sums. The bias goes with the first."""
    multiplied = () if factors is None else (tl.load(factors + row),)
    added = () if bias is None else (tl.load(bias + row, is_first, 0),)
    return multiplied, added


@triton.jit
def end_split(total, acc, terms, TYPE: tl.constexpr, FOLDS: tl.constexpr):
    """Finish a split, and add it to those before it, as linear/split_k.py defines."""
    for index in tl.static_range(len(terms[0])):
        acc *= terms[0][index]
    for index in tl.static_range(len(terms[1])):
        acc += terms[1][index].to(tl.float32)
    if FOLDS == 1:
        return acc
    else:
        return (total.to(tl.float32) + acc.to(TYPE).to(tl.float32)).to(total.dtype)


@triton.jit
def gate_rows(acc, epilogue):
    ROWS: tl.constexpr = acc.shape[0]
    TOKENS: tl.constexpr = acc.shape[1]
    gate, up = tl.split(acc.reshape([ROWS // 16, 2, 8, TOKENS]).permute([0, 2, 3, 1]))
    return activate(gate, up, epilogue).reshape([ROWS // 2, TOKENS])


@triton.jit
def pair_of(pairs, row, present):
    return row if pairs is None else tl.load(pairs + row, present, 0)


@triton.jit
def load_delta(delta, pair, present, row, expert, rows):
    """Load what adapters add to an expert's sums, from delta [pairs, rows]."""
    return tl.load(delta + (pair - expert).to(tl.int64) * rows + row, present, 0).to(tl.float32)


@triton.jit
def weigh_pairs(acc, pair, present, output, shares, shared, shared_weights, tokens, outputs):
    """Multiply experts' results by their routing weights. `shared` goes with first choices."""
    acc *= tl.load(shares + pair, present, 0)
    if shared is not None:
        is_first = present & (pair < tokens)
        plus = tl.load(shared + pair * outputs + output, is_first & (output < outputs), 0)
        if shared_weights is not None:
            plus *= tl.load(shared_weights + pair, is_first, 0)
        acc += plus
    return acc
