"""A token's logprob and the top logprobs, and the kernel that computes a prompt's logprobs.

    logits   [slice, vocabulary]: a slice of the step's tokens, from `first` on
    targets  [tokens, 2]: the prompt's next token, or -1; and how many top logprobs to list
    scores   [tokens, Drawn.WIDTH]

A softmax is (best logit, one over the temperature, log of the total mass, cut).
"""

import triton
import triton.language as tl

from sluice.kernels.reference import draw
from sluice.kernels.triton_ops.launch import await_inputs
from sluice.kernels.triton_ops.sampling.logits import (
    ABSENT,
    CHUNK,
    add_up,
    is_finite,
    is_kept,
    load_logits,
    weight_of,
)
from sluice.kernels.triton_ops.step.columns import (
    DRAWN_LOGPROB,
    DRAWN_RANK,
    DRAWN_TOKEN,
    DRAWN_TOP_LOGPROBS,
    DRAWN_TOP_TOKENS,
    DRAWN_WIDTH,
    LOGPROB_IDS_WIDTH,
    NON_FINITE,
)

LOWEST_LOGPROB = tl.constexpr(draw.LOWEST_LOGPROB)


@triton.jit(do_not_specialize=["first"])
def score(
    logits, unused, targets, scores, first,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    index = first + tl.program_id(0)
    target = tl.load(targets + 2 * index)
    if target >= 0:
        source = logits + tl.program_id(0).to(tl.int64) * VOCAB, unused, target < 0
        own = load_logits(source, target, target >= 0)
        chunk_best = tl.full([PADDED_CHUNKS], ABSENT, tl.float32)
        chunk_mass = tl.zeros([PADDED_CHUNKS], tl.float32)
        ahead = tl.zeros([CHUNK], tl.int32)
        for chunk in range((VOCAB + CHUNK - 1) // CHUNK):
            ids = chunk * CHUNK + tl.arange(0, CHUNK)
            x = load_logits(source, ids, ids < VOCAB)
            here, peak = tl.arange(0, PADDED_CHUNKS) == chunk, tl.max(x)
            chunk_best = tl.where(here, peak, chunk_best)
            mass = tl.log(add_up(weight_of(x, peak, 1.0)))
            chunk_mass = tl.where(here, mass, chunk_mass)
            ahead += ((x > own) | ((x == own) & (ids < target))).to(tl.int32)
        entry = scores + index * DRAWN_WIDTH
        tl.store(entry + DRAWN_TOKEN, tl.where(is_finite(chunk_best), target, NON_FINITE))
        tl.store(entry + DRAWN_RANK, 1 + tl.sum(ahead))
        report(
            entry, source, target, tl.load(targets + 2 * index + 1), chunk_best, chunk_mass,
            1.0, (ABSENT, 0), VOCAB, PADDED_CHUNKS,
        )  # fmt: skip


@triton.jit
def report(
    entry, source, token, top_logprobs, chunk_best, chunk_mass, scale, cut,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Write a token's logprob and the top logprobs into an entry of `drawn` or `scores`.

    Return the softmax.
    """
    best = tl.max(chunk_best)
    mass = add_up(tl.exp((chunk_best - best) * scale + chunk_mass))
    softmax = best, scale, tl.log(mass), cut
    own = load_logits(source, token, token >= 0)
    tl.store(entry + DRAWN_LOGPROB, _logprob_bits(own, token, softmax))
    list_top(
        entry, DRAWN_TOP_TOKENS, DRAWN_TOP_LOGPROBS, source, top_logprobs, chunk_best, softmax,
        VOCAB, PADDED_CHUNKS,
    )  # fmt: skip
    return softmax


@triton.jit
def list_top(
    entry, TOKENS: tl.constexpr, LOGPROBS: tl.constexpr, source, count, chunk_best, softmax,
    VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Write the best tokens and their logprobs into an entry, from these two columns on."""
    # Take the best token that is left, and lower its chunk's best to the next one there.
    last_logit, last_token = softmax[0], -1
    for rank in range(count):
        chunk = tl.argmax(chunk_best, 0)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(source, ids, ids < VOCAB)
        x = tl.where((x < last_logit) | ((x == last_logit) & (ids > last_token)), x, ABSENT)
        last_logit, last_token = tl.max(x), chunk * CHUNK + tl.argmax(x, 0)
        tl.store(entry + TOKENS + rank, last_token)
        tl.store(entry + LOGPROBS + rank, _logprob_bits(last_logit, last_token, softmax))
        runner_up = tl.max(tl.where(ids == last_token, ABSENT, x))
        chunk_best = tl.where(tl.arange(0, PADDED_CHUNKS) == chunk, runner_up, chunk_best)


@triton.jit
def report_ids(id_logprobs, logprob_ids, count, source, softmax):
    """Write the logprobs of the `count` tokens that a row asked for by id."""
    place = tl.arange(0, LOGPROB_IDS_WIDTH)
    ids = tl.load(logprob_ids + place, place < count, 0)
    bits = _logprob_bits(load_logits(source, ids, place < count), ids, softmax)
    tl.store(id_logprobs + place, bits, place < count)


@triton.jit
def _logprob_bits(logit, token, softmax):
    logprob = tl.maximum((logit - softmax[0]) * softmax[1] - softmax[2], LOWEST_LOGPROB)
    logprob = tl.where(is_kept(logit, token, softmax[3]), logprob, LOWEST_LOGPROB)
    return logprob.to(tl.int32, bitcast=True)
