"""Routing and the experts' matmuls, against a slow fp64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import Experts, Linear, Norm, Routing, clamped_swiglu
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.rows import Bounds

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")  # the interpreter, on padding


class Mixture:
    def __init__(self, bench, routing, hidden=48, inner=24, biased=False, scale_block=None):
        self.bench, self.routing, self.hidden = bench, routing, hidden
        self.in_fp8 = scale_block is not None
        router = bench.random(routing.experts, hidden) / hidden**0.5
        self.router = router if biased else bench.rounded(router)  # as in the published models
        self.bias = bench.rng.normal(0, 0.1, routing.experts).astype(np.float32) * biased
        self.gate_up, gate_up = self._linear(2 * inner, hidden, scale_block)
        self.down, down = self._linear(hidden, inner, scale_block)
        bias = bench.runtime.tensor(self.bias, "float32") if biased else None
        router = bench.runtime.tensor(self.router, "float32" if biased else bench.dtype)
        self.experts = Experts(routing, router, gate_up, down, bias)

    def _linear(self, outputs, inputs, scale_block):
        bench, total = self.bench, self.routing.experts * outputs
        values = bench.rounded(bench.random(total, inputs) / inputs**0.5)
        linear = Linear(bench.tensor(values))
        if self.in_fp8:
            shape = (total // scale_block, inputs // scale_block) if scale_block else (total, 1)
            scales = bench.rng.uniform(0.002, 0.01, shape).astype(np.float32)
            stored = fp8.narrow(values * 200)
            values = fp8.dequantize(stored, scales).astype(np.float64)
            tensors = bench.runtime.tensor(stored, FP8), bench.runtime.tensor(scales, "float32")
            linear = Linear(tensors[0], None, tensors[1])
        return values.reshape(-1, outputs, inputs), linear

    def run(self, x, shared=None, residual=None):
        """As a step of so many tokens, padded with NaN."""
        bench, ops = self.bench, self.bench.ops
        ops.rows.reset()
        bench.admit(0, [0] * len(x), [1] * -(-len(x) // 16))
        shape, _ = bench.stage({0: len(x)})

        def padded(values, wide=False):
            if values is None:
                return None
            padding = ((0, shape.tokens - len(x)), (0, 0))
            values = np.pad(values, padding, constant_values=np.nan)
            return bench.wide(values) if wide else bench.tensor(values)

        for _ in range(2):  # the second pass has poisoned outputs and used counters
            bench.poison_outputs()
            partials = ops.experts(padded(x), self.experts, padded(shared), padded(residual, True))
        partials = bench.runtime.download(partials).astype(np.float64)
        return partials.reshape(-1, shape.tokens, self.hidden).sum(0)[: len(x)]

    def check(self, tokens, with_shared=False):
        x = self.bench.random(tokens, self.hidden)
        shared = self.bench.random(tokens, self.hidden) if with_shared else None
        expected = np.array([self.reference(token) for token in x]) + (shared if with_shared else 0)
        error = np.linalg.norm(self.run(x, shared) - expected, axis=1)
        error /= np.linalg.norm(expected, axis=1)
        tolerance = 2e-5 if self.bench.dtype == "float32" else 1e-2
        assert np.median(error) < tolerance
        # In FP8 a token's largest value may lie on a border, and round a whole step the other way.
        assert error.max() < (2**-4 if self.in_fp8 else tolerance)

    def reference(self, token):
        routing, logits = self.routing, self.router @ token
        softmax = np.exp(logits) / np.exp(logits).sum()
        scores = softmax if routing.scoring == "softmax" else 1 / (1 + np.exp(-logits))
        merit = (scores + self.bias).reshape(routing.groups, -1)
        best_groups = np.argsort(-np.sort(merit)[:, -2:].sum(1), kind="stable")
        merit[best_groups[routing.chosen_groups :]] = -np.inf
        chosen = np.argsort(-merit.ravel(), kind="stable")[: routing.chosen]
        weights = routing.scale * scores / (scores[chosen].sum() if routing.normalize else 1)
        total = 0
        for expert in chosen:
            gate, up = np.split(self.gate_up[expert] @ self.as_read(token), 2)
            gated = self.as_read(gate / (1 + np.exp(-gate)) * up)
            total = total + weights[expert] * (self.down[expert] @ gated)
        return total

    def as_read(self, x):
        if not self.in_fp8:
            return x
        x = x.astype(NUMPY_TYPES[self.bench.dtype]).astype(np.float32)
        return fp8.round_tokens(x[None])[0]


@pytest.mark.parametrize("tokens", [1, 19])
def test_softmax_routing(make_bench, tokens):
    Mixture(make_bench(), Routing(8, 2)).check(tokens)


def test_an_expert_with_more_tokens_than_a_tile(make_bench):
    Mixture(make_bench(), Routing(2, 2, normalize=False), hidden=80, inner=136).check(131)


@pytest.mark.parametrize("groups", [1, 3, 4])
def test_groups_a_correction_bias_and_shared_experts(make_bench, groups):
    routing = Routing(12, 3, "sigmoid", groups, min(groups, 2), scale=2.5)
    Mixture(make_bench(), routing, biased=True).check(9, with_shared=True)


@pytest.mark.parametrize("tokens", [1, 7])
def test_biases_an_activation_a_routers_own_norm_and_the_scales_and_gate(make_bench, tokens):
    bench = make_bench()
    mixture, tensor = Mixture(bench, Routing(16, 3)), bench.tensor
    x, shared = bench.random(2, tokens, 48)
    residual = bench.rng.choice([-3.0, 3.0], (tokens, 48))  # whose norm every type holds exactly
    up_bias, down_bias, (router_bias, scales) = (
        bench.random(16, 48),
        bench.random(16, 48),
        bench.random(2, 16),
    )
    weight, shared_gate, old = bench.random(48), bench.random(1, 48) / 8, mixture.experts
    mixture.experts = replace(
        old,
        gate_up=old.gate_up._replace(bias=tensor(up_bias.ravel()), activation=clamped_swiglu(2, 1)),
        down=old.down._replace(bias=tensor(down_bias.ravel())),
        router_bias=tensor(router_bias),
        router_norm=Norm(tensor(weight), 0, gain=0.5),
        output_scales=bench.wide(scales),
        shared_gate=tensor(shared_gate),
    )
    routed = residual / 6 * weight
    expected = shared / (1 + np.exp(-routed @ shared_gate.T))
    for token, logits in enumerate(routed @ mixture.router.T + router_bias):
        chosen = np.argsort(-logits)[:3]
        for expert, share in zip(
            chosen, np.exp(logits[chosen]) / np.exp(logits[chosen]).sum(), strict=True
        ):
            gate, up = np.split(mixture.gate_up[expert] @ x[token] + up_bias[expert], 2)
            inner = gate.clip(max=1) / (1 + np.exp(-2 * gate.clip(max=1))) * (up.clip(-1, 1) + 1)
            result = mixture.down[expert] @ inner + down_bias[expert]
            expected[token] += share * scales[expert] * result
    bench.assert_close(bench.wide(mixture.run(x, shared, residual)), expected)


@pytest.mark.parametrize("scale_block", [0, 128], ids=["by row", "by block"])
@pytest.mark.parametrize("tokens", [1, 34])
def test_experts_in_fp8(make_bench, scale_block, tokens):
    Mixture(make_bench(), Routing(3, 2), 256, 128, scale_block=scale_block).check(tokens)


@pytest.mark.parametrize("scale_block", [None, 0, 128], ids=["plain", "by row", "by block"])
def test_a_tokens_bits_do_not_depend_on_its_step(make_bench, scale_block):
    bench = make_bench(Bounds(8, 1024, 16, 1024))
    if bench.runtime.device.kind != "cuda":
        pytest.skip("only a card's tiles differ in their arithmetic")
    mixture = Mixture(bench, Routing(16, 4), 1024, 384, scale_block == 128, scale_block)
    x = bench.random(1000, 1024)
    whole = mixture.run(x)
    np.testing.assert_allclose(whole[-1], mixture.reference(x[-1]), atol=0.1 * whole.std())
    for tokens in (1, 30, 200):
        np.testing.assert_array_equal(mixture.run(x[-tokens:]), whole[-tokens:])


def test_nor_do_they_with_shared_experts_ragged_tiles_and_an_expert_that_none_chooses(make_bench):
    bench = make_bench(Bounds(8, 4096, 16, 4096))
    if bench.runtime.device.kind != "cuda" or bench.dtype == "float32":
        pytest.skip("only on a card, in 16 bits, have many tokens a kernel of their own")
    mixture = Mixture(bench, Routing(40, 3), 320, 192)
    favour = np.linspace(1, -2, 40) - 100 * (np.arange(40) == 7)
    gate = bench.tensor(bench.random(1, 320) / 16)
    mixture.experts = replace(mixture.experts, router_bias=bench.tensor(favour), shared_gate=gate)
    x, shared = bench.random(2, 4000, 320)
    parts = [mixture.run(x[at : at + 500], shared[at : at + 500]) for at in range(0, 4000, 500)]
    assert np.isfinite(parts).all()
    np.testing.assert_array_equal(mixture.run(x, shared), np.concatenate(parts))


@pytest.mark.parametrize("case", ["pending norm", "shared", "biased"])
def test_a_lone_token_has_the_bits_that_it_has_among_others(make_bench, case):
    bench = make_bench()
    if bench.runtime.device.kind != "cuda" or bench.dtype == "float32":
        pytest.skip("only on a card, in 16 bits, has a lone token kernels of its own")
    routing = Routing(48, 5, "sigmoid" if case == "biased" else "softmax")
    hidden, inner = 2048 if case == "pending norm" else 1040, 208
    mixture = Mixture(bench, routing, hidden, inner, case == "biased")
    ops, tensor, experts = bench.ops, bench.tensor, mixture.experts
    if case == "shared":
        experts = replace(experts, shared_gate=tensor(bench.random(1, hidden) / 32))
    if case == "biased":
        experts = replace(
            experts,
            gate_up=experts.gate_up._replace(bias=tensor(bench.random(48 * 2 * inner))),
            down=experts.down._replace(bias=tensor(bench.random(48 * hidden))),
            router_bias=tensor(bench.random(48)),
            output_scales=bench.wide(bench.random(48)),
        )
    norm, inputs = Norm(tensor(bench.random(hidden)), 1e-6), bench.random(3, 64, hidden)
    reader = Linear(experts.router) if case == "pending norm" else None

    def run(first, count):
        ops.rows.reset()
        bench.admit(0, [0] * count, [1] * 4)
        bench.stage({0: count})
        residual, branch, shared = inputs[:, first : first + count]
        residual, branch, shared = bench.wide(residual), tensor(branch), tensor(shared)
        bench.poison_outputs()
        x = ops.add_norm(residual, branch, norm, reader)
        partials = ops.experts(x, experts, None if reader else shared)
        results = map(bench.runtime.download, (partials, residual))
        return np.concatenate(
            [one.astype(np.float64).reshape(-1, count, hidden) for one in results]
        )

    crowded = run(0, 64)
    assert np.isfinite(crowded).all()
    np.testing.assert_array_equal(np.hstack([run(token, 1) for token in range(64)]), crowded)


def test_ties_go_to_the_lower_expert(make_bench):
    mixture = Mixture(make_bench(), Routing(8, 3, "sigmoid", 4, 2))
    mixture.router[:] = 0
    mixture.bench.runtime.upload(mixture.experts.router, mixture.router)
    mixture.check(3)


def test_a_token_of_nan_harms_no_other(make_bench):
    mixture = Mixture(make_bench(), Routing(6, 2, "sigmoid", 3, 1))
    x = mixture.bench.random(4, mixture.hidden)
    alone = mixture.run(x[:3])
    x[3] = np.nan
    np.testing.assert_allclose(mixture.run(x)[:3], alone, 1e-4, 1e-6)
