"""The Triton filter where its list of groups is long, so that many programs share the search."""

import numpy as np
import pytest

from sluice.kernels.reference import draw
from sluice.kernels.state.rows import Bounds, Drawn
from tests.kernels.bench import Bench
from tests.kernels.sampling_reference import kept_by_sorting, sample

VOCAB = 18001  # three shares, and a ragged end
WIDE = [
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 9000},
    {"temperature": 2.0, "top_k": 12000, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 1e-4, "top_p": 0.6},
]


@pytest.fixture
def make_bench(triton_runtime):
    from sluice.kernels.triton_ops.op_set import TritonOps

    def make(dtype="float32"):
        if dtype == "bfloat16" and triton_runtime.device.kind != "cuda":
            pytest.skip("bf16 needs a card")
        bounds = Bounds(rows=8, context=64, block_size=16, tokens=32)
        ops = TritonOps(triton_runtime, bounds, [], VOCAB, dtype)
        return Bench(triton_runtime, ops, dtype)

    return make


def assert_as_by_sorting(bench, logits, filters, seen=None, **options):
    """`seen` are the logits once they are adjusted."""
    seen = logits if seen is None else seen
    drawn = sample(bench, logits, filters, seed=5, **options)
    cuts = bench.runtime.download(bench.ops.sampler.cuts)
    for own, entry, cut in zip(filters, drawn, cuts, strict=False):
        kept, pivot = kept_by_sorting(seen, **own), cut.view(np.float32)[0]
        actual = (seen > pivot) | ((seen == pivot) & (np.arange(VOCAB) <= cut[1]))
        np.testing.assert_array_equal(actual, kept, str(own))
        assert entry[Drawn.TOKEN] == draw.draw(seen, kept, own["temperature"], 5, 0, position=3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_shared_search_settles_every_bit_of_the_logits_type(make_bench, dtype):
    bench = make_bench(dtype)
    assert_as_by_sorting(bench, bench.random(VOCAB), WIDE)


def test_a_shared_search_settles_the_bits_that_a_penalty_adds(make_bench):
    bench = make_bench("float16")
    logits = bench.rounded(np.where(np.arange(VOCAB) % 2, -3.0, 3.0))
    logits[[8, 10]] = 3.5
    seen = logits.copy()
    seen[[0, 2]] = np.float32(3.0) / np.float32(1.0000002)  # a few of fp32's last bits lower
    filters = [{"temperature": 1.0, "top_k": VOCAB // 2}]
    assert_as_by_sorting(
        bench, logits, filters, seen, tokens=(0, 2, 2), repetition_penalty=1.0000002
    )


@pytest.mark.parametrize("values", [[-7.5], [0.0, -0.0], [-1.0, 0.0, 2.0**-130, 1.0]])
def test_ties_are_kept_by_id_across_chunks(make_bench, values):
    bench = make_bench()
    filters = [{"temperature": 1.0, "top_k": top_k} for top_k in (3, 2 * draw.CHUNK, 7000)]
    assert_as_by_sorting(bench, bench.rng.choice(values, VOCAB), [*filters, WIDE[0]])


def test_top_p_finds_its_pivot_where_the_best_tokens_share_a_group(make_bench):
    bench = make_bench()
    logits = bench.random(VOCAB)
    logits[64:74] += 16
    filters = [{"temperature": 1.0, "top_p": top_p} for top_p in (0.9, 0.999)]
    assert_as_by_sorting(bench, bench.rounded(logits), filters)


def test_a_rows_draw_does_not_depend_on_the_rows_beside_it_or_before(make_bench):
    bench = make_bench("float16")
    logits, options = bench.random(VOCAB), {"logprobs_mode": "processed_logprobs", "seed": 3}
    alone = sample(bench, logits, WIDE[:1], **options)[0]
    others = [{}, {"temperature": 1.0, "top_k": 2}, WIDE[1] | {"presence_penalty": 1.0}]
    together = sample(bench, logits, [WIDE[0], *others, WIDE[0]], **options)
    assert together[0].tolist() == together[-1].tolist() == alone.tolist()
