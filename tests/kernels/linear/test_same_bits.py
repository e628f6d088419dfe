"""The Triton ops without a cache give a token the same bits in any step.

On a card this tests the tensor cores too. The interpreter is given a product that adds in order, as
they do, so there it tests the splits and their folding.
"""

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import GELU_TANH, Linear, Norm
from sluice.kernels.runtime.base import FP8
from sluice.kernels.state.rows import Bounds, Drawn
from tests.interpreter import product_in_order
from tests.kernels.bench import Bench

LARGE_TILES = [(tokens, rows) for tokens in (128, 192, 256) for rows in (128, 192)]


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def make_bench(request, triton_runtime, monkeypatch):
    from sluice.kernels.triton_ops.op_set import TritonOps

    runtime, dtype = triton_runtime, request.param
    if runtime.device.kind != "cuda":
        if dtype != "float16":
            pytest.skip("the interpreter has no bf16, and in fp32 no split is rounded")
        builder = "triton.runtime.interpreter.InterpreterBuilder"
        monkeypatch.setattr(f"{builder}.create_dot", product_in_order)
        monkeypatch.setattr("sluice.kernels.triton_ops.linear.tuning.MOST_UNFOLDED", 32)

    def make(bounds, vocab=64):
        return Bench(runtime, TritonOps(runtime, bounds, [], vocab, dtype), dtype)

    return make


def on_card(bench):
    return bench.runtime.device.kind == "cuda"


@pytest.mark.parametrize(
    ("width", "inputs", "scales"),
    [
        (128, 512, None),
        (576, 2048, None),
        (140, 200, None),
        (128, 1024, (128, 1)),
        (256, 512, (2, 4)),
    ],
    ids=["two splits", "eight", "ragged", "FP8 by row", "FP8 by block"],
)
def test_linear_layers_do_not_depend_on_the_tokens_beside(make_bench, width, inputs, scales):
    """Many tokens fold the splits, few leave them to the norm, and one leaves that to a matmul."""
    bench = make_bench(Bounds(1, 16, 16, 9000))
    if width > 256 and not on_card(bench):
        pytest.skip("to the interpreter, this is the case before")
    ops, tensor, download = bench.ops, bench.runtime.tensor, bench.runtime.download
    counts = [9000, 1, 20, 150, 300] if on_card(bench) else [33, 1]
    x, weight = bench.random(counts[0], inputs), bench.random(width, inputs) / 16
    start, bias = bench.random(counts[0], width), bench.random(width)
    linear = Linear(bench.tensor(weight), bench.tensor(bias))
    if scales:
        values, factor = fp8.narrow(1000 * weight), np.float32(1e-3)
        factors = tensor(np.full(scales, factor), "float32")
        linear = linear._replace(weight=tensor(values, FP8), scales=factors)
        weight = values.astype(np.float64) * factor
    total = start + (fp8.round_tokens(x.astype(np.float32)) if scales else x) @ weight.T + bias
    norm = Norm(bench.tensor(bench.random(width)), 0.1)
    reader = Linear(bench.tensor(bench.random(256, width) / 16), activation=GELU_TANH)

    def results(count):
        last, residual = bench.tensor(x[-count:]), bench.wide(start[-count:])
        normed = ops.add_norm(residual, ops.linear_partials(last, linear), norm, reader)
        outputs = [download(ops.gated_linear(normed, reader)), download(ops.linear(normed, reader))]
        bench.assert_close(residual, total[-count:], tolerance=5e-3)
        outputs += [download(residual), download(ops.gated_linear(last, linear))]
        return np.hstack([output.astype(np.float32) for output in outputs])

    expected = results(counts[0])
    assert np.isfinite(expected).all()
    for count in counts[1:]:
        np.testing.assert_array_equal(results(count), expected[-count:], f"{count} tokens")


@pytest.mark.parametrize("in_fp8", [False, True], ids=["16 bits", "FP8"])
@pytest.mark.parametrize("shape", LARGE_TILES, ids=str)
def test_each_large_tile_gives_the_bits_of_a_small_one(triton_runtime, monkeypatch, shape, in_fp8):
    """Gated, folded, in partials and in fp32, with several tiles a program and ragged edges."""
    from sluice.kernels.triton_ops.linear import tuning
    from sluice.kernels.triton_ops.op_set import TritonOps

    if triton_runtime.device.capability[0] != 9:
        pytest.skip("these tiles are Hopper's")
    ops = TritonOps(triton_runtime, Bounds(1, 16, 16, 1000), [], 64, "bfloat16")
    bench, download = Bench(triton_runtime, ops, "bfloat16"), triton_runtime.download
    x, weight = bench.random(1000, 512), bench.random(592, 512) / 16
    linear = Linear(bench.tensor(weight), bench.tensor(bench.random(592)))
    if in_fp8:
        factors = triton_runtime.tensor(1e-3 + bench.random(592, 1) / 1e4, "float32")
        values = triton_runtime.tensor(fp8.narrow(1000 * weight), FP8)
        linear = linear._replace(weight=values, scales=factors)
    sizes = tuning.WeightShape(592, 512, 2 - in_fp8, 0)
    assert sizes.splits == 2

    def gated(last):
        return ops.gated_linear(last, linear)

    def summed(last):
        total = partials = ops.linear_partials(last, linear)
        if len(partials.shape) == 3:
            ops.add_partials(total := ops.buffer("total", last.shape[0], 592), partials)
        return total

    def wide(last):
        return ops.linear_into(ops.buffer("wide", last.shape[0], 592, 0, "float32"), last, linear)

    forms = [(gated, 1, 1), (summed, 1, 2)] + ([] if in_fp8 else [(summed, 2, 1), (wide, 1, 1)])
    forms = [form for form in forms if tuning.has_registers(*shape, sizes, form[2])]
    if not forms:
        pytest.skip("this tile has no registers for FP8's scales")
    for form, splits, folds in forms:
        expected = [download(form(bench.tensor(x[at : at + 50]))) for at in range(0, 1000, 50)]
        tile = tuning.large_tile(5, *shape, sizes, splits, folds)
        with monkeypatch.context() as patch:
            patch.setattr(ops.matmul, "tile", lambda *_, tile=tile: tile)
            assert download(form(bench.tensor(x))).tobytes() == np.vstack(expected).tobytes()


def test_the_tokens_that_are_drawn_from_keep_their_residual_whole(make_bench):
    """Scoring finishes a token where it lies, and sampling finishes a copy of it."""
    bench = make_bench(Bounds(16, 16, 16, 16))
    bench.admit(0, [1, 2, 3], [1])
    _, runs = bench.stage({0: 3})
    tensors = [bench.wide(bench.random(4, 32) * 1.0001), bench.tensor(bench.random(4, 32))]
    for copy, whole in zip(bench.ops.last_tokens(tensors, runs), tensors, strict=True):
        assert bench.runtime.download(copy).tobytes() == bench.runtime.download(whole)[2].tobytes()


def test_scoring_gives_the_logprobs_of_the_draws(make_bench):
    bench = make_bench(Bounds(16, 16, 16, 16), vocab=2112)
    ops, rows = bench.ops, 16 if on_card(bench) else 2
    hidden = bench.tensor(bench.random(16, 32))
    head = Linear(bench.tensor(bench.random(2112, 32)), cap=30)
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
