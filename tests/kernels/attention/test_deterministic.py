"""Under --deterministic, the Triton ops give a token the same bits in any step.

On a card this tests the tensor cores too. The interpreter is given a product that adds in order, as
they do, so there it tests the splits, the segments and the slots.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import Linear, Norm
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds, Drawn
from sluice.shared.speculation import Speculation
from tests.kernels.attention.test_attention import Scene
from tests.kernels.bench import Bench

LENGTH = 800  # of the sequence that is attended to: three segments and a part of one
BOUNDS = Bounds(16, 1024, 16, 1024, Speculation(4))
NARROW = Heads(4, 1, 16)


def product_in_order(builder, a, b, total, *_):
    left, right = (fp8.widen(x.data) if x.dtype.is_fp8() else x.data for x in (a, b))
    terms = np.multiply(left.T[:, :, None], right[:, None, :], dtype=total.data.dtype)
    return type(total)(sum(terms, total.data), total.dtype.scalar)


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def make_bench(request, triton_runtime, monkeypatch):
    from sluice.kernels.triton_ops.op_set import TritonOps

    runtime, dtype = triton_runtime, request.param
    if runtime.device.kind != "cuda":
        if dtype != "float32":
            pytest.skip("16 bits need a card")
        builder = "triton.runtime.interpreter.InterpreterBuilder"
        monkeypatch.setattr(f"{builder}.create_dot", product_in_order)

    def make(bounds=BOUNDS, heads=NARROW, vocab=64, cache_dtype=None):
        ops = TritonOps(runtime, bounds, [heads], vocab, dtype, cache_dtype)
        return Bench(runtime, ops, dtype, heads)

    return make


def on_card(bench):
    return bench.runtime.device.kind == "cuda"


def assert_same_bits(actual, expected, what):
    differing = (actual.astype(np.float32) != expected.astype(np.float32)).sum()
    assert not differing, f"{what}: {differing} of {actual.size} values differ"


@pytest.mark.parametrize(
    ("width", "inputs", "scales"),
    [(256, 512, None), (140, 200, None), (256, 512, (256, 1)), (256, 512, (2, 4))],
    ids=["split", "ragged", "FP8 by row", "FP8 by block"],
)
def test_linear_layers_do_not_depend_on_the_tokens_beside(make_bench, width, inputs, scales):
    bench = make_bench(Bounds(1, 16, 16, 9000))
    ops, tensor, download = bench.ops, bench.runtime.tensor, bench.runtime.download
    counts = [9000, 1, 20, 150, 300] if on_card(bench) else [33, 1]
    x, weight = bench.random(counts[0], inputs), bench.random(width, inputs) / 16
    linear = Linear(bench.tensor(weight))
    if scales:
        values, factor = fp8.narrow(1000 * weight), np.float32(1e-3)
        linear = Linear(tensor(values, FP8), scales=tensor(np.full(scales, factor), "float32"))
        weight = values.astype(np.float64) * factor
    product = (fp8.round_tokens(x.astype(np.float32)) if scales else x) @ weight.T
    norm = Norm(bench.tensor(np.ones(width)), 0.1)

    def results(count):
        last, residual = bench.tensor(x[-count:]), bench.tensor(np.zeros((count, width)))
        normed = ops.add_norm(residual, ops.linear_partials(last, linear), norm)
        bench.assert_close(residual, product[-count:], tolerance=5e-3)
        outputs = normed, ops.linear(last, linear), ops.gated_linear(last, linear)
        return np.hstack([download(output) for output in outputs])

    expected = results(counts[0])
    for count in counts[1:]:
        assert_same_bits(results(count), expected[-count:], f"{count} tokens")


class Sequence:
    """One sequence's queries, with its KV in the pool several times over."""

    def __init__(self, bench, copies):
        self.bench, heads, size = bench, bench.heads, LENGTH // 16
        layout = CacheLayout(16, bench.dtype)
        regions = [layout.declare(name, heads.kv, heads.width) for name in "kv"]
        self.layer = AttentionLayer(heads, *regions, rope=None)
        self.pool = KvPool(bench.runtime.device, layout, copies * size)
        kv = bench.random(size, layout.block_elements).astype(NUMPY_TYPES[layout.dtype])
        stored = np.concatenate([kv[:1], *[kv] * copies])
        bench.runtime.device.copy(self.pool.memory.address, stored.ctypes.data, stored.nbytes)
        self.blocks = (1 + np.arange(copies * size)).reshape(copies, size).tolist()
        sharpness = bench.rng.choice([0.5, 2, 8], (LENGTH, 1))
        self.queries = sharpness * bench.random(LENGTH, heads.queries * heads.width)

    def attend(self, runs, drafts=0):
        """Runs are (copy, first position, count). Gives the kind of step, positions and outputs."""
        bench, ops = self.bench, self.bench.ops
        ops.rows.reset()
        for row, (copy, first, count) in enumerate(runs):
            bench.admit(row, [0] * (first + count - drafts), self.blocks[copy], first)
        shape, _ = bench.stage({row: count for row, (_, _, count) in enumerate(runs)})
        positions = np.concatenate([first + np.arange(count) for _, first, count in runs])
        queries = bench.tensor(self.queries[np.resize(positions, shape.tokens)])
        bench.poison_outputs()
        out = bench.mixer.attention(ops.prepare(shape, self.pool), queries, self.layer)
        return shape.kind, positions, bench.runtime.download(out)[: len(positions)]


STEPS = {
    "chunks": ("mixed", [(0, 765, 9), (1, 760, 2), (2, 790, 1)], 0),
    "a segment's last token": ("decode", [(0, 767, 1)], 0),
    "a segment's first token": ("decode", [(0, 768, 1)], 0),
    "several rows": ("decode", [(row, 760 + 6 * row, 1) for row in range(4)], 0),
    "a shared prefix": ("cascade", [(0, 770 + row, 1) for row in range(4)], 0),
    "drafts, which share less of it": ("cascade", [(0, 765, 5)], 4),
}
# In 16 bits, a slip in the last bit of a sum shows in few outputs.
EVERY_TOKEN = {
    f"from {first}": ("decode", [(row, first + row, 1) for row in range(16)], 0)
    for first in range(0, LENGTH, 16)
} | {
    f"shared from {first}": ("cascade", [(0, first + row, 1) for row in range(16)], 0)
    for first in range(320, LENGTH, 16)
}


@pytest.mark.parametrize(
    "heads",
    [NARROW, Heads(32, 8, 128), Heads(7, 1, 64), Heads(32, 4, 128), Heads(2, 2, 256)],
    ids=["narrow", "groups of 4", "groups of 7", "groups of 8", "wide"],
)
def test_attention_does_not_depend_on_the_step(make_bench, heads):
    bench = make_bench(heads=heads)
    if heads.width > 16 and not on_card(bench):
        pytest.skip("to the interpreter, all heads are alike")
    # Where a tile holds few rows, a short prefix would not be worth sharing, and go untested.
    bench.mixer.metadata.tuning = replace(bench.mixer.metadata.tuning, least_saving=0)
    sequence, first = Sequence(bench, 16), 0 if on_card(bench) else 760
    _, _, expected = sequence.attend([(0, first, LENGTH - first)])
    for name, (wanted_kind, runs, drafts) in (STEPS | (EVERY_TOKEN if first == 0 else {})).items():
        kind, positions, actual = sequence.attend(runs, drafts)
        assert kind == wanted_kind, name
        assert_same_bits(actual, expected[positions - first], name)


def test_attention_with_too_few_partials_lets_more_segments_lead(make_bench, monkeypatch):
    monkeypatch.setattr(
        "sluice.kernels.triton_ops.attention.deterministic_metadata.MOST_TRAILING", 2
    )
    sequence = Sequence(make_bench(), 2)
    _, _, expected = sequence.attend([(0, 790, 10)])
    for runs in ([(0, 799, 1), (1, 790, 1)], [(0, 790 + row, 1) for row in range(4)]):
        _, positions, actual = sequence.attend(runs)
        assert_same_bits(actual, expected[positions - 790], f"{len(runs)} rows")


@pytest.mark.parametrize("seed", range(12))
def test_long_contexts_are_covered_once_within_the_tables(triton_runtime, seed):
    from sluice.kernels.triton_ops.attention.deterministic_metadata import DeterministicMetadata
    from sluice.kernels.triton_ops.attention.metadata import CascadeGroup, Decodes
    from sluice.kernels.triton_ops.attention.tuning import SEGMENT, tune_deterministic_attention

    rng, heads = np.random.default_rng(seed), Heads(32, 1 << seed % 4, 128)
    tuning = tune_deterministic_attention(
        SimpleNamespace(capability=(9, 0), processors=132), heads, "float16"
    )
    metadata, rows = (
        DeterministicMetadata(Bounds(256, 1 << 17, 16, 256), heads, tuning),
        [3, 40, 256][seed % 3],
    )
    context, runs = rng.integers(SEGMENT + 1, 1 << 17, rows), np.arange(rows)
    members = [[run, run + 1] for run in range(0, min(rows - 1, 2 * seed), 2)]
    groups = [
        CascadeGroup(pair, (context[pair].min() - 1) // SEGMENT * SEGMENT) for pair in members
    ]
    parts, first_partial, cascade = metadata._divide(Decodes(runs, runs, context), groups)
    assert len(parts) <= metadata.num_parts(rows)

    partials = []
    for run in runs:
        pieces = [
            (a, b, first_partial[run] + partial, a == 0)
            for row, _, _, a, b, partial in cascade
            if row == run // 2 * 2
        ]
        for _, _, a, b, lead_end, partial, _, _ in parts[parts[:, 0] == run]:
            pieces.append(
                (a, b, partial + (1 + (a - lead_end) // SEGMENT) * (a >= lead_end), a < lead_end)
            )
        starts, ends, _, _ = zip(*sorted(pieces), strict=True)
        assert (*starts, context[run]) == (0, *ends)
        for a, b, partial, leads in sorted(pieces):
            partials += range(partial, partial + (1 if leads else -(-(b - a) // SEGMENT)))
    assert partials == list(range(len(partials)))
    assert len(partials) <= metadata.max_partials


def test_attention_is_right(make_bench):
    scene = Scene(make_bench, Heads(4, 1, 64))
    prefix = scene.add(0, cached=730, count=1)[:45]
    for row in range(1, 5):
        scene.add(row, cached=720 + 21 * row, count=1, shared_blocks=prefix)
    scene.add(5, cached=0, count=19)
    scene.add(6, cached=500, count=20)
    scene.add(8, cached=0, count=1)
    scene.check(done=[2])
    assert scene.bench.mixer.metadata._groups


def test_scoring_gives_the_logprobs_of_the_draws(make_bench):
    bench = make_bench(vocab=2100)
    ops, rows = bench.ops, 16 if on_card(bench) else 2
    hidden, head = bench.tensor(bench.random(16, 32)), Linear(bench.tensor(bench.random(2100, 32)))
    for row in range(rows):
        bench.admit(row, [0], [1], temperature=[1, 0.7][row % 2], seed=row, top_logprobs=2)
    _, runs = bench.stage(dict.fromkeys(range(rows), 1))
    ops.sample(ops.logits(hidden[:runs], head), filtered=False)
    drawn = bench.table("drawn")[:rows]
    ops.rows.tables.write("targets", [[token, 2] for token in drawn[:, Drawn.TOKEN]])
    bench.stage({})
    ops.score(hidden[:rows], 0, head)
    columns = [Drawn.LOGPROB, Drawn.TOP_LOGPROBS, Drawn.TOP_LOGPROBS + 1]
    assert bench.table("scores")[:rows, columns].tolist() == drawn[:, columns].tolist()
