"""Linear layers and experts in 4 bits: their values against fp64, and their bits in any step."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from sluice.kernels.four_bit import FourBitWeight, dequantize, in_bands, split_fp4_scales
from sluice.kernels.layers import Linear, Routing, clamped_swiglu
from sluice.kernels.op_sets import find_op_set
from sluice.kernels.state.rows import Bounds
from sluice.shared.model.weight_formats import FourBit
from tests.interpreter import product_in_order
from tests.kernels.bench import Bench
from tests.kernels.cpu_targets import TARGETS, target_named
from tests.kernels.linear.test_experts import Mixture

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")  # the interpreter, on padding

AWQ, SCATTERED = FourBit("asymmetric", 128), FourBit("symmetric", 32, ordered=True)
NVFP4, MXFP4 = FourBit("fp4", 16), FourBit("fp4", 32)
GPTQ = FourBit("asymmetric", 64, ordered=True)
TUNING = "sluice.kernels.triton_ops.four_bit.tuning"
SWIGLU = clamped_swiglu(1.7, 3.0)


def named(value):
    return value.description if isinstance(value, FourBit) else None


def random_weight(bench, format, rows, inputs, experts=1):
    """Return a weight on the device, and its values [experts, rows, inputs] in fp64."""
    rng, tensor, total = bench.rng, bench.runtime.tensor, experts * rows
    codes, groups = rng.integers(0, 16, (total, inputs)), (total, inputs // format.group)
    spans = codes.reshape(total, -1, 4, 4, 2)  # by j, word and half, as the layout is drawn
    words = (spans << 4 * np.arange(4)[:, None, None] + [0, 16]).sum((2, 4)).reshape(total, -1)
    words, factors, order = words.astype(np.uint32).view(np.int32), None, None
    if format.kind == "fp4":
        scales = np.exp2(rng.uniform(-8, 8.8, groups)).astype(ml_dtypes.float8_e4m3fn)
        stored, factors = split_fp4_scales(scales := scales.astype(np.float32))
        factors *= np.float32(gain := 0.003 / inputs**0.5)
        values = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64) * gain
    else:
        stored = scales = bench.rounded(rng.uniform(0.02, 0.3, groups) / inputs**0.5)
        zeros = rng.integers(0, 17, groups) if format.kind == "asymmetric" else np.full(groups, 8)
        stored = np.stack([scales, zeros], -1) if format.kind == "asymmetric" else scales
        values = codes - zeros.repeat(format.group, 1)
    values, stored = values * scales.repeat(format.group, 1), in_bands(stored)
    np.testing.assert_allclose(dequantize(format, words, stored, factors), values, rtol=1e-6)
    values = values.reshape(experts, rows, inputs)
    if format.ordered:
        order = np.stack([rng.permutation(inputs) for _ in range(experts)])
        values = np.take_along_axis(values, order.argsort()[:, None], axis=2)
    weight = FourBitWeight(
        format,
        tensor(words, "int32"),
        tensor(stored, bench.dtype if factors is None else "uint8"),
        None if factors is None else tensor(factors, "float32"),
        None if order is None else tensor(order.repeat(2, 0), "int32"),
    )
    return weight, values


def activated(both):
    gate, up = np.split(both, 2, axis=-1)
    gate, up = gate.clip(max=SWIGLU.limit), up.clip(-SWIGLU.limit, SWIGLU.limit)
    return gate / (1 + np.exp(-SWIGLU.slope * gate)) * (up + 1)


class FourBitMixture(Mixture):
    def __init__(self, bench, format, routing, hidden, inner):
        self.format = format
        super().__init__(bench, routing, hidden, inner)

    def _linear(self, outputs, inputs, _):
        weight, values = random_weight(
            self.bench, self.format, outputs, inputs, self.routing.experts
        )
        return values, Linear(weight)


@pytest.fixture
def bench_of(request, runtime, monkeypatch):
    def make(op_set, dtype="float32", tokens=160):
        request.getfixturevalue("triton_runtime" if op_set == "triton" else "cpu_runtime")
        options = {"target": target_named(op_set)} if op_set in TARGETS else {}
        if op_set == "triton":
            if dtype != "float32" and runtime.device.kind != "cuda":
                dtype, builder = "float16", "triton.runtime.interpreter.InterpreterBuilder"
                monkeypatch.setattr(f"{builder}.create_dot", product_in_order)
            options = {"dtype": dtype}
        ops = find_op_set("kernels" if op_set in TARGETS else op_set)
        bounds = Bounds(1, max(512, tokens), 16, tokens)
        return Bench(runtime, ops(runtime, bounds, [], 64, **options), dtype)

    return make


def check_linear(bench, format, rows, inputs, counts, gated=True):
    """Check a layer, plain and gated, on the last so many tokens. All counts give the same bits."""
    ops, download = bench.ops, bench.runtime.download
    weight, [values] = random_weight(bench, format, rows, inputs)
    x, bias, first = bench.random(counts[0], inputs), bench.random(rows), None
    linear, expected = Linear(weight, bench.tensor(bias), activation=SWIGLU), x @ values.T + bias
    for count in counts:
        bench.poison_outputs()
        last, total = bench.tensor(x[-count:]), bench.wide(np.zeros((count, rows)))
        ops.add_norm(total, ops.linear_partials(last, linear), None)
        bench.assert_close(total, expected[-count:])
        found = [download(total)]
        if gated:
            bench.assert_close(out := ops.gated_linear(last, linear), activated(expected[-count:]))
            found.append(download(out).astype(np.float32))
        first = np.hstack(found) if first is None else first
        np.testing.assert_array_equal(np.hstack(found), first[-count:], f"{count} tokens")


def check_experts(bench, format, routing, hidden, inner, counts):
    mixture = FourBitMixture(bench, format, routing, hidden, inner)
    x, shared = bench.random(counts[0], hidden), bench.random(counts[0], hidden)
    first = mixture.run(x, shared)
    expected = np.array([mixture.reference(token) for token in x[-40:]]) + shared[-40:]
    bench.assert_close(bench.wide(first[-40:]), expected)
    for count in counts[1:]:
        np.testing.assert_array_equal(mixture.run(x[-count:], shared[-count:]), first[-count:])


@pytest.mark.parametrize(
    ("op_set", "format"),
    [("kernels", format) for format in (AWQ, SCATTERED, NVFP4)]
    + [(target, GPTQ) for target in TARGETS]
    + [("paddle", GPTQ), ("paddle", MXFP4)],
    ids=named,
)
def test_layers_and_experts_on_the_cpu(cpu_runtime, bench_of, op_set, format):
    bench, counts = bench_of(op_set), [53] if op_set == "paddle" else [53, 3, 1]
    check_linear(bench, format, 2 * 48, 3 * max(format.group, 32), counts)
    check_experts(bench, format, Routing(5, 2), 128, 128 if format.group > 32 else 96, counts)


@pytest.mark.parametrize("format", [GPTQ, NVFP4], ids=named)
def test_the_kernel_for_any_card_in_fp32(bench_of, format):
    check_linear(bench_of("triton"), format, 2 * 48, 3 * max(format.group, 32), [3], gated=False)


@pytest.fixture
def choose_kernel(triton_runtime, monkeypatch):
    """Hopper runs the kernel in Gluon, and is made to run that for any card too."""

    def choose(kernel):
        if kernel == "any card" and triton_runtime.device.capability[0] != 9:
            pytest.skip("another case has run it")
        monkeypatch.setattr(f"{TUNING}.USES_GLUON", kernel != "any card")

    return choose


# On a card, the first of each has more turns than its rings have stages, and more tiles than
# programs.
@pytest.mark.parametrize(
    ("kernel", "format", "dtype", "inputs", "counts"),
    [
        ("best", AWQ, "float16", 3072, [1100, 100, 50, 20, 12, 1]),
        ("best", AWQ, "float16", 1024, [1600, 1]),
        ("best", NVFP4, "bfloat16", 512, [2100, 1]),
        ("best", SCATTERED, "bfloat16", 352, [20, 1]),
        ("best", MXFP4, "float16", 352, [1]),
        ("any card", AWQ, "float16", 1024, [300, 1]),
        ("any card", AWQ, "float16", 1024, [1600, 1]),
    ],
    ids=named,
)
def test_a_layers_bits_do_not_depend_on_the_step(
    triton_runtime, bench_of, choose_kernel, monkeypatch, kernel, format, dtype, inputs, counts
):
    """Few tokens leave the splits to the norm, more fold them, and many widen the weight first."""
    choose_kernel(kernel)
    rows = 2 * 1200
    if triton_runtime.device.kind != "cuda":
        monkeypatch.setattr(f"{TUNING}.MOST_UNFOLDED", 2)
        monkeypatch.setattr(f"{TUNING}.LEAST_WIDENED", 17)
        rows, inputs, counts = 2 * 48, min(inputs, 512), [17, 3, 1][-len(counts) :]
    check_linear(bench_of("triton", dtype, 2112), format, rows, inputs, counts)


@pytest.mark.parametrize(
    ("kernel", "format", "dtype", "counts"),
    [
        ("best", MXFP4, "bfloat16", [700, 100, 30, 12, 1]),
        ("best", replace(GPTQ, group=32), "float16", [12, 1]),
        ("any card", MXFP4, "bfloat16", [700, 1]),
    ],
    ids=named,
)
def test_an_experts_bits_do_not_depend_on_the_step(
    triton_runtime, bench_of, choose_kernel, kernel, format, dtype, counts
):
    choose_kernel(kernel)
    sizes = Routing(8, 2), 1504, 352
    if triton_runtime.device.kind != "cuda":
        sizes, counts = (Routing(3, 2), 96, 32), [min(counts[0], 110), 1]
    check_experts(bench_of("triton", dtype, 704), format, *sizes, counts)
