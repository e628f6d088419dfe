"""What the samplers' tests share: logits of several kinds, a filter by sorting, and one draw."""

import numpy as np

VOCAB = 8300  # several chunks and more than one tile of groups, with a ragged end


def make_logits(rng, kind):
    noise = rng.standard_normal(VOCAB)
    return {
        "peaked": noise * 5,
        "flat": noise * 0.3,
        "tied": np.round(noise) - 1,
        "masked": np.where(rng.random(VOCAB) < 0.004, noise, -np.inf),
    }[kind]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def kept_by_sorting(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order] - logits.max()) / temperature)
    order, weights = (values[weights >= min_p][: top_k or None] for values in (order, weights))
    before = np.cumsum(weights) - weights
    return np.isin(
        np.arange(len(logits)), order[before < top_p * weights.sum()] if top_p < 1 else order
    )


def sample(bench, logits, params, tokens=(1, 2, 3), **options):
    """Draw once for each of `params`, in rows that are not in the order of their runs.

    `allowed` among a row's parameters is the mask of its grammar.
    """
    rows, params = bench.ops.rows, [own | options for own in params]
    rows.reset()
    masks = {run: own.pop("allowed") for run, own in enumerate(params) if "allowed" in own}
    order, blocks = list(range(len(params)))[::-1], [1] * -(-len(tokens) // rows.bounds.block_size)
    for run, (row, own) in enumerate(zip(order, params, strict=True)):
        grammar = 0 if run in masks else None
        bench.admit(row, list(tokens), blocks, len(tokens) - 3, grammar=grammar, **own)
    step = rows.advance(order, [3] * len(order))
    rows.write_mask_indices(step, list(masks))
    for entry, allowed in enumerate(masks.values()):
        bits = np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little")
        rows.tables.write("masks", bits.view(np.int32), entry)
    _, runs = bench.ops.stage(step)
    logits = bench.tensor(np.resize(logits, (runs, logits.shape[-1])))
    bench.ops.sample(logits, step.adjusted, step.filtered)
    return bench.table("drawn")[: len(params)]
