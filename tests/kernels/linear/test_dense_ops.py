"""The ops that need no cache, against fp64, on ragged sizes and over poisoned outputs."""

from functools import partial

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import Linear, Norm
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds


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
    ("outputs", "inputs", "biased"),
    [(2060, 200, True), (2060, 200, False), (140, 1100, False), (208, 336, False)],
)
def test_linear_and_its_gated_form(make_bench, tokens, outputs, inputs, biased):
    """Only the last weight suits the kernel for Hopper."""
    bench = make_bench()
    x, bias = bench.random(tokens, inputs), bench.random(outputs)
    weight = bench.random(outputs, inputs) / 16
    linear = Linear(bench.tensor(weight), bench.tensor(bias) if biased else None)
    product = x @ weight.T + bias * biased
    gate, up = np.split(product, 2, axis=1)
    bench.assert_close(twice(bench, lambda: bench.ops.linear(bench.tensor(x), linear)), product)
    gated = twice(bench, lambda: bench.ops.gated_linear(bench.tensor(x), linear))
    bench.assert_close(gated, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("tokens", [3, 40, 100])
def test_the_norm_finishes_a_linear_layers_sums(make_bench, tokens):
    bench = make_bench()
    x, residual = bench.random(tokens, 1104), bench.random(tokens, 144)
    weight, on_device = bench.random(144, 1104) / 16, bench.tensor(residual)
    linear, norm = Linear(bench.tensor(weight)), Norm(bench.tensor(np.ones(144)), 0.1)
    partials = twice(bench, lambda: bench.ops.linear_partials(bench.tensor(x), linear))
    bench.ops.add_norm(on_device, partials, norm)
    bench.assert_close(on_device, residual + x @ weight.T)


@pytest.mark.parametrize("scales", [(256, 1), (2, 9)], ids=["by row", "by block"])
@pytest.mark.parametrize("tokens", [1, 3, 50, 150])
def test_linear_layers_in_fp8(make_bench, tokens, scales):
    bench = make_bench()
    x = bench.rounded(bench.random(tokens, 1152) * bench.rng.uniform(0.1, 9, (tokens, 1)))
    values = fp8.narrow(100 * bench.random(256, 1152))
    factors = bench.rng.uniform(1e-4, 4e-4, scales).astype(np.float32)
    tensor, ops = bench.runtime.tensor, bench.ops
    linear = Linear(tensor(values, FP8), scales=tensor(factors, "float32"))
    weight = values.astype(np.float64) * np.kron(factors, np.ones(np.array([256, 1152]) // scales))
    unrounded = tokens == 1 and hasattr(ops, "launch")
    product = (x if unrounded else fp8.round_tokens(x.astype(np.float32))) @ weight.T
    gate, up = np.split(product, 2, axis=1)
    close = partial(bench.assert_close, tolerance=5e-3)  # a value on a border may round either way
    close(twice(bench, lambda: ops.linear(bench.tensor(x), linear)), product)
    gated = twice(bench, lambda: ops.gated_linear(bench.tensor(x), linear))
    close(gated, gate / (1 + np.exp(-gate)) * up)
    residual, norm = bench.tensor(np.zeros((tokens, 256))), Norm(bench.tensor(np.ones(256)), 0.1)
    ops.add_norm(residual, ops.linear_partials(bench.tensor(x), linear), norm)
    close(residual, product)


@pytest.mark.parametrize("shape", [(256, 1), (2, 3)], ids=["by row", "by block"])
def test_quantising_a_weight_rounds_it_once_and_uses_the_range(shape):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((256, 384)) * 10.0 ** rng.uniform(-6, 2, (256, 1))
    weight = weight.astype(NUMPY_TYPES["bfloat16"])
    weight[5] = 0
    scales = fp8.choose_scales(weight, shape)
    scaled = weight.astype(np.float64) / np.kron(scales, np.ones(np.array([256, 384]) // shape))
    assert fp8.quantize(weight, scales).tobytes() == scaled.astype(NUMPY_TYPES[FP8]).tobytes()
    largest = np.abs(scaled).reshape(shape[0], -1, shape[1], 384 // shape[1]).max(axis=(1, 3))
    assert ((largest == 0) | ((largest > 224) & (largest <= 448))).all()


def test_embed_and_logits_follow_the_runs(make_bench):
    bench = make_bench(vocab=64)
    table, layout = bench.random(64, 1100), CacheLayout(16, bench.dtype)
    layout.declare("keys", 2, 16)
    bench.admit(5, [9, 8, 7, 6], [1], cached=1)
    bench.admit(2, [63, 0, 5], [2])
    shape, runs = bench.stage({5: 3, 2: 2})
    batch = bench.ops.prepare(shape, KvPool(bench.runtime.device, layout, 2))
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
