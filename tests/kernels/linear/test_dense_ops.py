"""The ops that need no cache, against fp64, on ragged sizes and over poisoned outputs."""

from functools import partial

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import GELU_TANH, SILU, Branch, Columns, Linear, Norm, clamped_swiglu
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds

ACTIVATIONS = {
    "silu": (SILU, lambda g, u: g / (1 + np.exp(-g)) * u),
    "gelu": (
        GELU_TANH,
        lambda g, u: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    ),
    "clamped": (
        clamped_swiglu(1.702, 7),
        lambda g, u: g.clip(max=7) / (1 + np.exp(-1.702 * g.clip(max=7))) * (u.clip(-7, 7) + 1),
    ),
}


def twice(bench, op):
    """The first call makes the output buffer, so that it can be poisoned before the second."""
    op()
    bench.poison_outputs()
    return op()


def rms(x):
    return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1)


def assert_in_fp32(bench, tensor, expected):
    """Whatever the model's type."""
    error = np.abs(bench.runtime.download(tensor) - expected)
    assert error.max() < 1e-4 * np.abs(expected).max()


def test_a_branch_is_normed_and_scaled_on_its_way_into_the_residual(make_bench):
    bench = make_bench()
    ops, (residual, a, b), weights = bench.ops, bench.random(3, 5, 72), bench.random(4, 72)
    norms = [Norm(bench.tensor(weight), 0.1, offset=1, gain=0.5) for weight in weights]
    factors, on_device = (weights + 1) / 2, bench.wide(residual)
    both = ops.add_branches(Branch(bench.tensor(a), norms[0]), Branch(bench.tensor(b), norms[1]))
    out = ops.add_norm(on_device, Branch(both, norms[2], bench.tensor(np.array([0.75]))), norms[3])
    total = (residual + rms(rms(a) * factors[0] + rms(b) * factors[1]) * factors[2]) * 0.75
    assert_in_fp32(bench, on_device, total)
    bench.assert_close(out, rms(total) * factors[3])
    bench.assert_close(ops.add_norm(on_device, bench.tensor(a), None), total + a)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_gates_and_keeps_a_nan(make_bench, name):
    bench, (activation, formula) = make_bench(), ACTIVATIONS[name]
    x, weight, bias = bench.random(3, 64), bench.random(160, 64), bench.random(160)
    linear = Linear(bench.tensor(weight), bench.tensor(bias), activation=activation)
    product, ups = x @ weight.T + bias, 5 * bench.random(3, 200)
    x[2, 0] = np.nan
    own = bench.ops.gated_linear(bench.tensor(x), linear)
    bench.assert_close(own, formula(*np.split(product[:2], 2, axis=1)), slice(2))
    by = bench.ops.gated_by(bench.tensor(x), linear, Columns(bench.tensor(ups), 8, 160))
    bench.assert_close(by, formula(product, ups[:, 8:168])[:2], slice(2))
    for out in (own, by):
        assert np.isnan(bench.runtime.download(out)[2].astype(np.float32)).all()


@pytest.mark.parametrize("width", [72, 1100])
@pytest.mark.parametrize("adds", [True, False])
def test_add_norm_updates_the_residual_and_returns_its_norm(make_bench, width, adds):
    bench = make_bench()
    residual, x, weight = bench.random(5, width), bench.random(5, width), bench.random(width)
    on_device, norm = bench.wide(residual), Norm(bench.tensor(weight), 0.1)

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
    [(260, 200, True), (260, 200, False), (140, 1100, False), (208, 336, False)],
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
    x, residual = bench.random(tokens, 1024), bench.random(tokens, 144)
    weight, on_device = bench.random(144, 1024) / 16, bench.wide(residual)
    bias, norm = bench.random(144), Norm(bench.tensor(np.ones(144)), 0.1)
    linear = Linear(bench.tensor(weight), bench.tensor(bias))
    partials = twice(bench, lambda: bench.ops.linear_partials(bench.tensor(x), linear))
    bench.ops.add_norm(on_device, partials, norm)
    bench.assert_close(on_device, residual + x @ weight.T + bias)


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
    product = fp8.round_tokens(x.astype(np.float32)) @ weight.T
    gate, up = np.split(product, 2, axis=1)
    close = partial(bench.assert_close, tolerance=5e-3)  # a value on a border may round either way
    close(twice(bench, lambda: ops.linear(bench.tensor(x), linear)), product)
    gated = twice(bench, lambda: ops.gated_linear(bench.tensor(x), linear))
    close(gated, gate / (1 + np.exp(-gate)) * up)
    residual, norm = bench.wide(np.zeros((tokens, 256))), Norm(bench.tensor(np.ones(256)), 0.1)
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
    hidden = bench.ops.add_norm(*bench.ops.last_tokens([embedded], runs), None, None)
    head, product = Linear(bench.tensor(table)), table[[6, 0]] @ table.T
    assert_in_fp32(bench, bench.ops.logits(hidden, head), product)
    assert_in_fp32(
        bench, bench.ops.logits(hidden, head._replace(cap=30)), 30 * np.tanh(product / 30)
    )

    rows = table[[8, 7, 6, 63, 0]]
    assert_in_fp32(bench, bench.ops.embed(batch, bench.tensor(table), 1.7)[:5], 1.7 * rows)
    projected, weight = bench.random(shape.tokens, 1100), bench.random(220)
    arguments = bench.tensor(table), 3.0, bench.tensor(projected), Norm(bench.tensor(weight), 0.1)
    by_layer = twice(bench, lambda: bench.ops.embed_layers(batch, *arguments))
    normed = rms(projected[:5].reshape(-1, 220)) * weight
    bench.assert_close(by_layer, 3 * rows + normed.reshape(5, -1), slice(5))


def test_more_writes_than_one_copy_holds_all_arrive(make_bench):
    bench = make_bench(Bounds(rows=2, context=150_000, block_size=1024, tokens=16))
    tokens = bench.rng.integers(0, 64, 140_000).tolist()
    bench.admit(1, tokens, [1])
    bench.stage({1: 1})
    assert bench.table("tokens")[1, :140_000].tolist() == tokens
