"""The mass that top-k, top-p and min-p keep in each chunk. Ties at the pivot go to the lowest ids.

kept  [runs, 2, chunks]: a chunk's mass above the pivot, relative to its best logit, and its ties
"""

import triton
import triton.language as tl

from sluice.kernels.triton_ops.sampling.logits import (
    CHUNK,
    CUT_LAST_TIE,
    CUT_TIES,
    CUT_WIDTH,
    load_cut,
    load_float,
    load_logits,
    weight_of,
)


@triton.jit
def kept_of(kept, run, VOCAB: tl.constexpr):
    """Point to a run's kept masses, and to its numbers of ties, each by chunk."""
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    masses = kept + 2 * run * CHUNKS
    return masses, masses + CHUNKS


@triton.jit
def take_ties(
    source, kept, cuts, run, chunk_best, scale, VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr
):
    """Share the kept ties out among the chunks. Return each one's log mass, and the final cut."""
    chunk = tl.arange(0, PADDED_CHUNKS)
    masses, ties = kept_of(kept, run, VOCAB)
    mass = tl.load(masses + chunk, chunk * CHUNK < VOCAB, 0.0)
    tied = tl.load(ties + chunk, chunk * CHUNK < VOCAB, 0.0)
    pivot, _ = load_cut(cuts, run)
    cuts += run * CUT_WIDTH
    room = load_float(cuts + CUT_TIES) - (tl.cumsum(tied) - tied)
    taken = tl.minimum(tl.maximum(room, 0.0), tied)
    mass += taken * weight_of(tl.minimum(pivot, chunk_best), chunk_best, scale)

    # The ties end in the first chunk that has no room for all of its own.
    end = tl.min(tl.where(taken < tied, chunk * CHUNK + taken.to(tl.int32), PADDED_CHUNKS * CHUNK))
    first, wanted = end // CHUNK * CHUNK, end % CHUNK
    last = first - 1
    if wanted > 0:
        ids = first + tl.arange(0, CHUNK)
        is_tie = load_logits(source, ids, ids < VOCAB) == pivot
        last = tl.max(tl.where(is_tie & (tl.cumsum(is_tie.to(tl.int32)) <= wanted), ids, 0))
    tl.store(cuts + CUT_LAST_TIE, last)
    return tl.log(mass), (pivot, last)
