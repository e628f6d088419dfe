"""Triton's LoRA kernels against fp64, and the bits of a token in steps of any size and mix."""

from functools import partial

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import Columns, Experts, Linear, Routing
from sluice.kernels.mixers.latent import LatentHeads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.rows import Bounds
from sluice.services.worker.adapters.packing import pack_adapter
from sluice.services.worker.adapters.peft import Factors
from sluice.services.worker.weights.lora_parts import LoraParts
from tests.kernels.bench import Bench
from tests.kernels.linear.test_four_bit import MXFP4, named, random_weight

RANKS = [40, 3, 16]  # of the slots


class AdaptedLayers:
    """Triton's ops, and random layers with an adapter in each slot."""

    def __init__(self, runtime, layers, most_rank, room=0):
        """`layers` has the modules' outputs and the inputs, for each fused layer.

        `room` is a --max-lora-rank above the largest rank."""
        from sluice.kernels.triton_ops.op_set import TritonOps

        self.runtime, self.dice = runtime, np.random.default_rng(0)
        self.on_card = runtime.device.kind == "cuda"
        self.dtype = "bfloat16" if self.on_card else "float16"
        parts = LoraParts(self.dtype)
        self.targets = [parts.declare(*layer) for layer in layers]
        self.sizes = [1, 32, 200, 700] if self.on_card else [1, 12]
        lora = parts.bounds(len(RANKS), room or most_rank)
        bounds = Bounds(1024, 16, 16, 1024, lora=lora)
        self.ops, self.deltas = TritonOps(runtime, bounds, [], 64, self.dtype), []
        for slot, rank in enumerate(min(rank, most_rank) for rank in RANKS):
            modules = {
                name: Factors(self.draw(rank, inputs), self.draw(size, rank), 2.0)
                for outputs, inputs in layers
                for name, size in list(outputs.items())[slot == 1 :]  # one leaves a part alone
            }
            empty = lambda size: np.empty(size, NUMPY_TYPES[self.dtype])  # noqa: E731
            packed = pack_adapter(modules, parts, lambda *_: slice(None), empty)
            self.ops.adapters.fill(slot, *packed)
            self.deltas.append({name: 2 * b @ a for name, (a, b, _) in modules.items()})
        self.slots = self.dice.integers(-1, len(RANKS), max(self.sizes))
        self.slots[:4] = 0, -1, 1, -1

    def draw(self, *shape):
        values = self.dice.normal(0, shape[-1] ** -0.5, shape)
        return values.astype(NUMPY_TYPES[self.dtype]).astype(np.float64)

    def weights(self, weight, outputs, slot):
        """The weight with a slot's adapter merged into it."""
        deltas, inputs = self.deltas[slot] if slot >= 0 else {}, weight.shape[1]
        parts = [deltas.get(name, np.zeros((size, inputs))) for name, size in outputs.items()]
        return weight + np.concatenate(parts)

    def run(self, op, x, tokens):
        """Run an op on some of the tokens, each with its slot. Add up any partials."""
        ops, rows = self.ops, np.arange(len(tokens))
        ops.adapters.by_row[rows] = self.slots[tokens]
        ops.adapters.stage(rows, np.ones_like(rows), len(rows), len(rows))
        ops.tables.write("used", [len(rows)])
        ops.uploader.flush()
        self.runtime.device.synchronize()
        out = self.runtime.download(op(self.runtime.tensor(x[tokens], self.dtype)))
        return out if out.ndim == 2 else sum(out.astype(np.float32)).astype(out.dtype)

    def check(self, op, x, expected, tolerance=0.03):
        whole = self.run(op, x, np.arange(len(x)))
        error = np.abs(whole.astype(np.float64) - expected).mean(1)
        assert (error < tolerance * np.abs(expected).mean(1)).mean() > 0.97
        base = np.flatnonzero(self.slots < 0)
        for tokens in [*map(np.arange, self.sizes[:-1]), base[: self.sizes[1]]]:
            if self.on_card:
                np.testing.assert_array_equal(self.run(op, x, tokens), whole[tokens])
            else:  # NumPy's matmul stands in for the tensor cores
                np.testing.assert_allclose(self.run(op, x, tokens), whole[tokens], 2e-3, 2e-3)


def gated(both):
    gate, up = np.split(both, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


CASES = {  # the modules' outputs, the inputs, the op, and the largest rank
    "partials": ({"q": 256, "k": 48, "v": 16}, 1280, "linear_partials", 16),
    "gated": ({"gate": 144, "up": 144}, 576, "gated_linear", 16),
    "gated, in FP8": ({"gate": 128, "up": 128}, 256, "gated_linear", 40),
    "gated, in 4 bits": ({"gate": 128, "up": 128}, 256, "gated_linear", 24),
    "ragged, and capped": ({"head": 301}, 72, "logits", 24),
}


@pytest.mark.parametrize("case", CASES)
def test_a_dense_layer(triton_runtime, case):
    outputs, inputs, name, rank = CASES[case]
    bench = AdaptedLayers(runtime := triton_runtime, [(outputs, inputs)], rank)
    weight = bench.draw(sum(outputs.values()), inputs)
    linear = Linear(runtime.tensor(weight, bench.dtype), lora=bench.targets[0])
    if "FP8" in case:
        scales = fp8.choose_scales(wide := weight.astype(np.float32), (len(weight), 1))
        values = fp8.quantize(wide, scales)
        stored = runtime.tensor(values, FP8), None, runtime.tensor(scales, "float32")
        linear = Linear(*stored, lora=linear.lora)
    if "4 bits" in case:
        packed, [weight] = random_weight(
            Bench(runtime, bench.ops, bench.dtype), MXFP4, *weight.shape
        )
        linear = linear._replace(weight=packed)
    x = bench.draw(len(bench.slots), inputs) * 2 ** round(np.log2(inputs**0.5))
    merged = [bench.weights(weight, outputs, slot) for slot in (*range(len(RANKS)), -1)]
    expected = np.stack([merged[slot] @ own for slot, own in zip(bench.slots, x, strict=True)])
    if name == "logits":
        bench.ops.vocab, linear = len(weight), linear._replace(cap=3.0)
        expected = 3 * np.tanh(expected / 3)
    expected = gated(expected) if name == "gated_linear" else expected
    op = getattr(bench.ops, name)
    bench.check(lambda x: op(x, linear), x, expected, 0.1 if "FP8" in case else 0.02)


@pytest.mark.parametrize("of_values", [False, True])
def test_latent_attentions_up_projection(triton_runtime, of_values):
    heads = LatentHeads(2, 24, 8, 40, 160)
    bench = AdaptedLayers(runtime := triton_runtime, [({"up": 128}, 160)], 16)
    ups = [bench.weights(np.zeros((128, 160)), {"up": 128}, slot) for slot in (0, 1, 2, -1)]
    ups = np.reshape(ups, (4, 2, 64, 160))[bench.slots]
    ups = ups[:, :, 24:].swapaxes(2, 3) if of_values else ups[:, :, :24]
    (tokens, _, inputs, outputs), factors = ups.shape, heads.lora_factors(of_values)
    x, expected = 8 * bench.draw(tokens, 2, inputs + 8), np.full((tokens, 2, outputs + 8), 0.125)
    expected[..., :outputs] += np.einsum("thi,thio->tho", x[..., :inputs], ups)

    def op(x):
        out = runtime.tensor(np.full((x.shape[0], 2 * (outputs + 8)), 0.125), bench.dtype)
        bench.ops.adapters.add_by_head(out, Columns(x, 0, x.shape[1]), bench.targets[0], 2, factors)
        return out

    bench.check(op, x.reshape(tokens, -1), expected.reshape(tokens, -1))


def test_no_bit_follows_the_largest_rank_that_a_server_allows(triton_runtime):
    """So --max-lora-rank is not in the KV fingerprint."""
    if triton_runtime.device.kind != "cuda":
        pytest.skip("NumPy's matmul stands in for the tensor cores")
    found = []
    for room in (16, 128):
        layers = [({"q": 256, "k": 48}, 1280)]
        bench = AdaptedLayers(triton_runtime, layers, 16, room)
        x = 32 * bench.draw(len(bench.slots), 1280)
        weight = triton_runtime.tensor(bench.draw(304, 1280), bench.dtype)
        op = partial(bench.ops.linear, linear=Linear(weight, lora=bench.targets[0]))
        found.append([bench.run(op, x, np.arange(size)) for size in bench.sizes[1:]])
    for narrow, wide in zip(*found, strict=True):
        np.testing.assert_array_equal(narrow, wide)


@pytest.mark.parametrize("format", [None, MXFP4], ids=named)
def test_experts_and_their_router(triton_runtime, format):
    count, hidden, inner = 4, 128, 96
    gate_up = {f"m.experts.{n}.{part}": inner for n in range(count) for part in ("gate", "up")}
    down = {f"m.experts.{n}.down": hidden for n in range(count)}
    layers = [(gate_up, hidden), (down, inner), ({"router": count}, hidden)]
    bench = AdaptedLayers(runtime := triton_runtime, layers, 16)
    weights = [bench.draw(sum(outputs.values()), inputs) for outputs, inputs in layers]
    linears = [
        Linear(runtime.tensor(weight, bench.dtype), lora=target)
        for weight, target in zip(weights, bench.targets, strict=True)
    ]
    for index in (0, 1) if format else ():
        rows, inputs = weights[index].shape
        stack, values = random_weight(
            Bench(runtime, bench.ops, bench.dtype), format, rows // count, inputs, count
        )
        weights[index], linears[index] = (
            np.concatenate(values),
            linears[index]._replace(weight=stack),
        )
    experts = Experts(
        Routing(count, 2), linears[2].weight, *linears[:2], router_lora=linears[2].lora
    )
    x, expected = 8 * bench.draw(len(bench.slots), hidden), []
    merged = [
        [bench.weights(weight, own[0], slot) for weight, own in zip(weights, layers, strict=True)]
        for slot in (*range(len(RANKS)), -1)
    ]
    for slot, own in zip(bench.slots, x, strict=True):
        ups, downs, router = (np.split(weight, count) for weight in merged[slot])
        scores = np.exp(np.concatenate(router) @ own)
        chosen = np.argsort(-scores)[:2]
        parts = [scores[n] * downs[n] @ gated(ups[n] @ own) for n in chosen]
        expected.append(sum(parts) / scores[chosen].sum())
    bench.check(lambda x: bench.ops.experts(x, experts), x, np.stack(expected))
