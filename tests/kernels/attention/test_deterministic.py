"""The Triton ops of attention give a token the same bits in any step, close to those of fp64.

On a card this tests the tensor cores too. The interpreter is given a product that adds in order, as
they do, so there it tests the tiles, the segments and the partials, on shorter segments.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds
from sluice.shared.speculation import Speculation
from tests.interpreter import product_in_order
from tests.kernels.attention.test_attention import admit
from tests.kernels.bench import Bench

ATTENTION = "sluice.kernels.triton_ops.attention"
NARROW, COPIES = Heads(4, 1, 16), 16


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def make_bench(request, triton_runtime, monkeypatch):
    from sluice.kernels.triton_ops.op_set import TritonOps

    runtime, dtype = triton_runtime, request.param
    if runtime.device.kind != "cuda":
        if dtype != "float32":
            pytest.skip("16 bits need a card")
        builder = "triton.runtime.interpreter.InterpreterBuilder"
        monkeypatch.setattr(f"{builder}.create_dot", product_in_order)
        monkeypatch.setattr(f"{ATTENTION}.tuning.SEGMENT", 128)
        monkeypatch.setattr(runtime.device, "processors", 4)

    def make(bounds, heads, cache_dtype=None):
        return Bench(
            runtime, TritonOps(runtime, bounds, [heads], 64, dtype, cache_dtype), dtype, heads
        )

    make.dtype, make.on_card = dtype, runtime.device.kind == "cuda"
    return make


def assert_same_bits(actual, expected, what):
    differing = (actual.astype(np.float32) != expected.astype(np.float32)).sum()
    assert not differing, f"{what}: {differing} of {actual.size} values differ"


class Sequence:
    """The queries of three segments and a part of one, with their KV in the pool many times."""

    def __init__(self, make_bench, heads, in_fp8=False, sinks=False):
        layout = CacheLayout(16, FP8 if in_fp8 else make_bench.dtype)
        regions = [layout.declare(f"a.{n}", heads.kv, heads.width, heads.window) for n in "kv"]
        bounds = layout.fit(Bounds(COPIES, 2048, 16, 2048, Speculation(4)))
        self.bench = bench = make_bench(bounds, heads, layout.dtype)
        # Where a tile holds few rows, a short prefix would not be worth sharing, and go untested.
        bench.mixer.metadata.tuning = tuning = replace(bench.mixer.metadata.tuning, least_saving=1)
        self.line, self.length = 3 * tuning.segment, 3 * tuning.segment + 32
        self.layer = AttentionLayer(
            heads,
            *regions,
            rope=None,
            kv_scales=bench.runtime.tensor(np.array([0.7, 1.3]), "float32") if in_fp8 else None,
            sinks=bench.runtime.tensor(5 * bench.random(heads.queries), "float32")
            if sinks
            else None,
        )
        size = self.length // 16
        self.pool = KvPool(bench.runtime.device, layout, COPIES * size)
        kv = bench.random(size, layout.block_elements).astype(NUMPY_TYPES[layout.dtype])
        stored = np.concatenate([np.full_like(kv[:1], np.nan), *[kv] * COPIES])
        self.kv = kv.reshape(size, 2, heads.kv, 16, -1).astype(np.float64).transpose(1, 2, 0, 3, 4)
        bench.runtime.device.copy(self.pool.memory.address, stored.ctypes.data, stored.nbytes)
        self.blocks = (1 + np.arange(COPIES * size)).reshape(COPIES, size)
        sharpness = bench.rng.choice([0.5, 2, 8], (self.length, 1))
        self.queries = sharpness * bench.random(self.length, heads.queries * heads.width)

    def attend(self, runs, drafts=0):
        """Runs are (copy, first position, count). Gives the kind of step, positions and outputs."""
        bench, ops = self.bench, self.bench.ops
        ops.rows.reset()
        for row, (copy, first, count) in enumerate(runs):
            blocks = self.blocks[copy].copy()
            blocks[: max(first + 1 - (bench.heads.window or self.length), 0) // 16] = 0  # freed
            admit(bench, row, first + count - drafts, blocks.tolist(), first)
        shape, _ = bench.stage({row: count for row, (_, _, count) in enumerate(runs)})
        positions = np.concatenate([first + np.arange(count) for _, first, count in runs])
        queries = bench.tensor(self.queries[np.resize(positions, shape.tokens)])
        if len(runs) < COPIES:  # it is slow
            bench.poison_outputs()
        out = bench.mixer.attention(ops.prepare(shape, self.pool), queries, self.layer)
        return shape.kind, positions, bench.runtime.download(out)[: len(positions)]

    def reference(self, position):
        """Attend in fp64."""
        heads, layer, download = self.bench.heads, self.layer, self.bench.runtime.download
        kv = self.kv.reshape(2, heads.kv, self.length, -1)[:, :, : position + 1]
        scales = np.ones(2) if layer.kv_scales is None else download(layer.kv_scales)
        keys, values = kv[:, :, -heads.window :] * scales.reshape(2, 1, 1, 1)
        q = self.queries[position].reshape(heads.kv, heads.group, -1)
        weights = np.exp(q @ keys.swapaxes(1, 2) * heads.width**-0.5)
        sinks = -np.inf if layer.sinks is None else download(layer.sinks).reshape(heads.kv, -1, 1)
        return (weights @ values / (weights.sum(2, keepdims=True) + np.exp(sinks))).ravel()

    def steps(self):
        """List steps by name, near the end of the third segment: their kind, runs and drafts."""
        line = self.line
        return {
            "chunks": ("mixed", [(0, line - 3, 9), (1, line - 8, 2), (2, line + 22, 1)], 0),
            "a segment's last token": ("decode", [(0, line - 1, 1)], 0),
            "a segment's first token": ("decode", [(0, line, 1)], 0),
            "several rows": ("decode", [(row, line - 8 + 6 * row, 1) for row in range(3)], 0),
            "a shared prefix": ("cascade", [(0, line + 18 + row, 1) for row in range(4)], 0),
            "drafts, which share part of a segment": ("cascade", [(0, line - 3, 5)], 4),
        }

    def every_token(self):
        """In 16 bits, a slip in the last bit of a sum shows in few outputs."""
        steps = {}
        for first in range(0, self.length, COPIES):
            runs = [(row, first + row, 1) for row in range(COPIES)]
            steps[f"from {first}"] = "decode", runs, 0
            if first > 160:
                steps[f"shared from {first}"] = "cascade", [(0, *run[1:]) for run in runs], 0
        return steps


CASES = {
    "narrow": (NARROW, {}),
    "narrow, with a window and sinks": (replace(NARROW, window=250), {"sinks": True}),
    "narrow, in FP8": (NARROW, {"in_fp8": True}),
    "groups of 4": (Heads(32, 8, 128), {}),
    "groups of 7": (Heads(7, 1, 64), {}),
    "groups of 12": (Heads(24, 2, 128), {}),
    "in FP8": (Heads(32, 8, 128), {"in_fp8": True}),
    "a short window and sinks": (Heads(16, 2, 64, 128), {"sinks": True}),
    "wide": (Heads(8, 2, 256), {}),
    "wide, with a window": (Heads(4, 2, 256, 1000), {}),
    "widest": (Heads(16, 1, 512), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_does_not_depend_on_the_step(make_bench, case):
    heads, options = CASES[case]
    if heads.width > 16 and not make_bench.on_card:
        pytest.skip("to the interpreter, all heads are alike")
    others = {"float32": heads.width == 16, "float16": case == "groups of 4"}
    if not others.get(make_bench.dtype, True):
        pytest.skip("each type would compile all kernels again")
    sequence = Sequence(make_bench, heads, **options)
    first = 0 if make_bench.on_card else sequence.line - 8
    _, _, expected = sequence.attend([(0, first, sequence.length - first)])
    tolerance = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}[make_bench.dtype]
    for position in range(first, sequence.length, 13):
        wanted = sequence.reference(position)
        error = np.linalg.norm(expected[position - first].astype(np.float64) - wanted)
        assert error < tolerance * np.linalg.norm(wanted), position

    def compare(steps):
        for name, (wanted_kind, runs, drafts) in steps.items():
            kind, positions, actual = sequence.attend(runs, drafts)
            assert kind == wanted_kind or not sequence.bench.mixer.cascades, name
            assert_same_bits(actual, expected[positions - first], name)

    if not make_bench.on_card:
        return compare(sequence.steps())
    metadata = sequence.bench.mixer.metadata
    for tile in (metadata.tuning.decode, metadata.tuning.lone_decode):
        metadata.decode_tile = lambda tokens, tile=tile: tile
        compare(sequence.steps() | sequence.every_token())


def test_with_too_few_partials_more_segments_lead(make_bench, monkeypatch):
    monkeypatch.setattr(f"{ATTENTION}.metadata.MOST_TRAILING", 2)
    sequence = Sequence(make_bench, NARROW)
    first = sequence.line + 18
    _, _, expected = sequence.attend([(0, first, 10)])
    for runs in ([(0, first + 9, 1), (1, first, 1)], [(0, first + row, 1) for row in range(4)]):
        _, positions, actual = sequence.attend(runs)
        assert_same_bits(actual, expected[positions - first], f"{len(runs)} rows")


@pytest.mark.parametrize("seed", range(12))
def test_long_contexts_are_covered_once_within_the_tables(triton_runtime, seed):
    from sluice.kernels.triton_ops.attention.metadata import (
        AttentionMetadata,
        CascadeGroup,
        Decodes,
    )
    from sluice.kernels.triton_ops.attention.tuning import tune_attention

    rng, heads = np.random.default_rng(seed), Heads(16, 1 << seed % 4, 128)
    card = SimpleNamespace(capability=(9, 0), processors=132)
    tuning = tune_attention(card, heads, "float16", "float16")
    metadata = AttentionMetadata(Bounds(256, 1 << 17, 16, 256), heads, tuning)
    rows, size = [3, 40, 256][seed % 3], tuning.segment
    context = (tuning.keys + 2 ** rng.uniform(0, 16.9, rows)).astype(int)
    members = [[run, run + 1] for run in range(0, min(rows - 1, 2 * seed), 2)]
    shared = [(context[pair].min() - 1) // tuning.keys * tuning.keys for pair in members]
    runs, groups = np.arange(rows), list(map(CascadeGroup, members, shared))
    tables = metadata.divide(Decodes(runs, runs, context), groups, rows)
    assert all(len(table) <= metadata.table_shapes()[name][0] for name, table in tables.items())

    partials = []
    for run in runs:
        pieces = [  # start, end, the end of its lead, the leading partial
            (a, b, lead_end, tables["members"][run, 1])
            for row, _, _, a, b, lead_end in tables.get("groups", [])
            if row == run // 2 * 2
        ]
        pieces += map(tuple, tables["parts"][tables["parts"][:, 0] == run, 2:6])
        starts, ends, _, leads = zip(*sorted(pieces), strict=True)
        assert (*starts, context[run]) == (0, *ends)
        partials += set(leads)
        for a, b, lead_end, lead in pieces:
            partials += (
                lead + 1 + (n - lead_end) // size for n in range(max(a, lead_end), b, size)
            )
    assert sorted(partials) == list(range(len(partials)))
    assert len(partials) <= metadata.max_partials
