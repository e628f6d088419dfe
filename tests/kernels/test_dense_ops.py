"""The ops that need no cache, against fp64, on ragged sizes and over poisoned outputs."""

import numpy as np
import pytest

from sluice.kernels.ops import Linear, Norm
from sluice.kernels.pool import CacheLayout, Pool
from sluice.kernels.rows import Bounds


def twice(bench, op):
    """The first call makes the output buffer, so that it can be poisoned before the second."""
    op()
    bench.poison_outputs()
    return op()


@pytest.mark.parametrize("width", [72, 1100])
@pytest.mark.parametrize("adds", [True, False])
def test_add_norm_updates_the_residual_and_returns_its_norm(make_bench, width, adds):
    bench = make_bench()
    residual, x, weight = bench.random(5, width), bench.random(5, width), bench.random(width)
    on_device, norm = bench.tensor(residual), Norm(bench.tensor(weight), 0.1)

    def op():
        bench.runtime.upload(on_device, residual)
        return bench.ops.add_norm(on_device, bench.tensor(x) if adds else None, norm)

    total = residual + x * adds
    expected = total / np.sqrt((total**2).mean(1, keepdims=True) + 0.1) * weight
    bench.assert_close(twice(bench, op), expected)
    bench.assert_close(on_device, total)


@pytest.mark.parametrize("tokens", [1, 3, 20, 130])
@pytest.mark.parametrize(
    ("lines", "inputs", "biased"), [(2060, 200, True), (2060, 200, False), (140, 1100, False)]
)
def test_linear_and_its_gated_form(make_bench, tokens, lines, inputs, biased):
    """The short, wide weight has its columns split among programs."""
    bench = make_bench()
    x, bias = bench.random(tokens, inputs), bench.random(lines)
    weight = bench.random(lines, inputs) / 16
    linear = Linear(bench.tensor(weight), bench.tensor(bias) if biased else None)
    product = x @ weight.T + bias * biased
    gate, up = np.split(product, 2, axis=1)
    bench.assert_close(twice(bench, lambda: bench.ops.linear(bench.tensor(x), linear)), product)
    gated = twice(bench, lambda: bench.ops.gated_linear(bench.tensor(x), linear))
    bench.assert_close(gated, gate / (1 + np.exp(-gate)) * up)


def test_embed_and_logits_follow_the_runs(make_bench):
    bench = make_bench(vocab=64)
    table, layout = bench.random(64, 1100), CacheLayout(16, bench.dtype)
    layout.declare("keys", 2, 16)
    bench.admit(5, [9, 8, 7, 6], [1], cached=1)
    bench.admit(2, [63, 0, 5], [2])
    shape, runs = bench.stage({5: 3, 2: 2})
    batch = bench.ops.prepare(shape, Pool(bench.runtime.device, layout, 2))
    embedded = twice(bench, lambda: bench.ops.embed(batch, bench.tensor(table)))
    bench.assert_close(embedded, table[[8, 7, 6, 63, 0]], slice(5))
    logits = bench.ops.logits(*bench.ops.last_tokens([embedded], runs), Linear(bench.tensor(table)))
    bench.assert_close(logits, table[[6, 0]] @ table.T)


def test_more_writes_than_one_copy_holds_all_arrive(make_bench):
    bench = make_bench(Bounds(rows=2, context=150_000, block_size=1024, tokens=16))
    tokens = bench.rng.integers(0, 64, 140_000).tolist()
    bench.admit(1, tokens, [1])
    bench.stage({1: 1})
    assert bench.table("tokens")[1, :140_000].tolist() == tokens
