"""The rope, the write to the pool and paged attention, against a slow fp64 reference.

The pool is NaN wherever nothing has been cached, and behind a window. Its blocks are handed out in
random order.
"""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.layers import Norm
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds, Row
from sluice.kernels.triton_ops.step.metadata_reuse import ROOM
from sluice.shared.protocol.messages import Admit, ChoiceParams
from sluice.shared.speculation import Speculation


def admit(bench, row, length, blocks, cached):
    """Admit a row whose blocks are those of the bench's heads: group 1's if they have a window."""
    limit, tables = bench.ops.bounds.context, {"blocks": blocks}
    if bench.heads.window:
        tables = {"blocks": [], "window_blocks": blocks}
    tables |= {"params": ChoiceParams(limit - length), "prompt_length": length}
    bench.ops.rows.admit(Admit(row, 0, [0] * length, cached, limit, **tables))


class Scene:
    """Steps of one layer. Further options are fields of `AttentionLayer`."""

    def __init__(
        self,
        make_bench,
        heads,
        block_size=16,
        in_fp8=False,
        rows=12,
        rotated=None,
        norms=(),
        norm_offset=0.0,
        all_heads=False,
        sinks=False,
        query_scales=False,
        **options,
    ):
        groups = {"groups": 2, "window": heads.window} if heads.window else {}
        self.bounds = Bounds(rows, 1024, block_size, 160, Speculation(4), **groups)
        self.bench = bench = make_bench(self.bounds, heads, cache_dtype=FP8 if in_fp8 else None)
        self.as_cached = fp8.narrow if in_fp8 else np.asarray
        self.heads, self.all_heads, self.norm_offset = heads, all_heads, norm_offset
        layout = CacheLayout(block_size, FP8 if in_fp8 else bench.dtype)
        _, keys, values, _ = (
            layout.declare(f"layer.{name}", heads.kv, heads.width, heads.window) for name in "akvz"
        )
        self.pool = KvPool(bench.runtime.device, layout, 4096 // block_size)
        # [block, region, position, head, width]; the pool has heads before positions
        self.cache = np.full(
            (self.pool.num_blocks + 1, 4, block_size, heads.kv, heads.width), np.nan
        )
        self.free = (1 + bench.rng.permutation(self.pool.num_blocks)).tolist()
        angles = bench.rng.uniform(0, 7, (1024, (heads.width if rotated is None else rotated) // 2))
        self.rope = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        rope = bench.runtime.tensor(self.rope, "float32") if self.rope.size else None
        self.norms = dict.fromkeys(norms)  # the values' has no weight
        for name, count in {"query": heads.queries, "key": heads.kv, "value": 0}.items():
            if name in norms and count:
                self.norms[name] = bench.random(count if all_heads else 1, heads.width)
            if name in norms:
                weight = bench.tensor(self.norms[name].ravel()) if count else None
                options[f"{name}_norm"] = Norm(weight, 0.1, norm_offset)
        self.sinks = 2 * bench.random(heads.queries, 1) + 2 if sinks else -np.inf
        self.query_scales = bench.rng.uniform(1, 2, 1024) if query_scales else np.ones(1024)
        if sinks:
            options["sinks"] = bench.runtime.tensor(self.sinks.ravel(), "float32")
        if query_scales:
            options["query_scales"] = bench.runtime.tensor(self.query_scales, "float32")
        self.layer = AttentionLayer(heads, keys, values, rope, **options)
        self.runs = {}
        self.kv_scales = np.ones((2, 1, 1))
        self.value_size = 1

    def scale_kv(self, key_scale, value_scale):
        """In place after the first call, as a weight update does it."""
        scales, runtime = np.float32([key_scale, value_scale]), self.bench.runtime
        if self.layer.kv_scales is None:
            self.layer = replace(self.layer, kv_scales=runtime.tensor(scales, "float32"))
        runtime.upload(self.layer.kv_scales, scales)
        self.kv_scales = scales.astype(np.float64).reshape(2, 1, 1)

    def add(self, row, cached, count, shared_blocks=(), drafts=0):
        size, blocks = self.bounds.block_size, list(shared_blocks)
        blocks += [self.free.pop() for _ in range(len(blocks), -(-(cached + count) // size))]
        first = max(len(shared_blocks) * size, cached + 1 - (self.heads.window or 1024))
        for position in range(first, cached + count * (self.layer.projects == "q")):
            kv = self.bench.random(2, self.heads.kv, self.heads.width)
            self.cache[blocks[position // size], 1:3, position % size] = self.as_cached(kv)
        admit(self.bench, row, cached + count - drafts, blocks, cached)
        self.runs[row] = cached, count, blocks
        return blocks

    def check(self, done=()):
        """Run a step, compare its output and the whole pool, and return its shape."""
        bench, ops, heads = self.bench, self.bench.ops, self.heads
        if done:
            bench.stage({})
            for row in done:
                ops.rows.tables.write("rows", [1], row, Row.DONE)
        shape, _ = bench.stage({row: count for row, (_, count, _) in self.runs.items()})
        stored = np.ascontiguousarray(
            self.cache.swapaxes(2, 3), NUMPY_TYPES[self.pool.layout.dtype]
        )
        bench.runtime.device.copy(self.pool.memory.address, stored.ctypes.data, stored.nbytes)
        layer = self.layer
        count = heads.queries * (1 + layer.gated) + (len(layer.projects) - 1) * heads.kv
        qkv = bench.random(shape.tokens, count, heads.width)
        qkv[:, -heads.kv :] *= self.value_size
        for _ in range(2):  # the second pass has poisoned outputs and used arrival counters
            bench.poison_outputs()
            batch = ops.prepare(shape, self.pool)
            x = bench.tensor(qkv.reshape(shape.tokens, -1))
            squares = bench.mixer.mean_squares(x, layer, 0.5) if self.all_heads else None
            out = bench.mixer.attention(batch, bench.mixer.rope_kv(batch, x, layer, squares), layer)

        start = 0
        for row, (cached, count, blocks) in self.runs.items():
            tokens, start = slice(start, start + count), start + count
            if row not in done:
                bench.assert_close(out, self.reference(qkv[tokens], cached, blocks), tokens)
        after = bench.read(self.pool.memory.address, stored.shape, stored.dtype).astype(np.float64)
        tolerance = 1e-5 if bench.dtype == "float32" else 2e-2
        np.testing.assert_allclose(after.swapaxes(2, 3)[1:], self.cache[1:], tolerance, tolerance)
        return shape

    def assert_grouped(self):
        if metadata := getattr(self.bench.mixer, "metadata", None):
            assert metadata._groups, "the rows were not grouped, so cascade attention went untested"

    def advance(self):
        """As the sampler and the scheduler would, after a step that only decodes."""
        rows = self.bench.ops.rows
        for row, (cached, _, blocks) in self.runs.items():
            rows.tables.write("rows", [cached + 1], row, Row.COMPUTED)
            if cached + 1 == len(blocks) * self.bounds.block_size:
                blocks.append(self.free.pop())
                rows.grow(row, blocks[-1:])
            self.runs[row] = cached + 1, 1, blocks

    def reference(self, qkv, cached, blocks):
        heads, layer, size, outputs = self.heads, self.layer, self.bounds.block_size, []
        for position, token in enumerate(qkv, cached):
            q, kv = np.split(token, [heads.queries * (1 + layer.gated)])
            q, gate = (q[0::2], 1 / (1 + np.exp(-q[1::2]))) if layer.gated else (q, 1)
            q = self.rotate(self.normed(q, "query"), position) * self.query_scales[position]
            if len(kv):
                k = self.rotate(self.normed(kv[: heads.kv], "key"), position)
                stored = self.as_cached([k, self.normed(kv[-heads.kv :], "value")] / self.kv_scales)
                self.cache[blocks[position // size], 1:3, position % size] = stored
            keys, values = (
                np.concatenate(self.cache[blocks, region])[: position + 1][-heads.window :]
                * self.kv_scales[region - 1]
                for region in (1, 2)
            )
            scores = q.reshape(heads.kv, heads.group, -1) @ keys.transpose(1, 2, 0)
            scores = scores.reshape(heads.queries, -1) * (layer.scale or heads.width**-0.5)
            weights = np.exp(scores) / (np.exp(scores).sum(1, keepdims=True) + np.exp(self.sinks))
            mixed = weights.reshape(heads.kv, heads.group, -1) @ values.swapaxes(0, 1)
            outputs.append(mixed.reshape(q.shape) * gate)
        return np.array(outputs)

    def normed(self, x, name):
        if name not in self.norms:
            return x
        if (weight := self.norms[name]) is None:
            return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1)
        square = 0.5 * (x**2).mean() if self.all_heads else (x**2).mean(1, keepdims=True)
        return x / np.sqrt(square + 0.1) * (weight + self.norm_offset)

    def rotate(self, x, position):
        half = self.rope.shape[1] // 2
        columns = np.arange(2 * half)
        a, b = columns.reshape(half, 2).T if self.layer.interleaved else columns.reshape(2, half)
        turn = self.rope[position, :half] + 1j * self.rope[position, half:]
        turned, out = (x[:, a] + 1j * x[:, b]) * turn, x.copy()
        out[:, a], out[:, b] = turned.real, turned.imag
        return out


QK, ALL = ("query", "key"), ("query", "key", "value")
LAYERS = {
    "groups of 4": (Heads(8, 2, 128), {"norms": QK}),
    "ragged": (Heads(14, 2, 24), {"interleaved": True, "block_size": 5, "rotated": 12}),
    "no grouping or rope": (Heads(2, 2, 16), {"block_size": 64, "rotated": 0}),
    "groups of 7": (Heads(7, 1, 64), {"block_size": 5, "query_scales": True}),
    "in FP8": (Heads(4, 1, 32), {"in_fp8": True}),
    "a window and sinks": (Heads(8, 2, 64, window=20), {"sinks": True}),
    "gated": (Heads(4, 1, 256), {"gated": True, "rotated": 64, "norms": QK, "norm_offset": 1.0}),
    "keys as values": (Heads(2, 1, 512), {"projects": "qk", "norms": ALL, "scale": 0.07}),
    "another's KV": (Heads(2, 1, 256, window=100), {"projects": "q", "norms": ("query",)}),
    "one norm for all": (Heads(12, 2, 32), {"norms": QK, "all_heads": True, "rotated": 16}),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_mixed_batch(make_bench, layer):
    heads, options = LAYERS[layer]
    scene = Scene(make_bench, heads, **options)
    scene.add(3, cached=150, count=1)
    scene.add(0, cached=0, count=37)
    scene.add(7, cached=0, count=1)
    scene.add(1, cached=131, count=18)
    scene.add(11, cached=15, count=2)
    scene.check()


def test_kv_in_fp8_takes_its_layers_scales(make_bench):
    scene = Scene(make_bench, Heads(4, 1, 32), in_fp8=True)
    scene.value_size = 1024  # far past the largest FP8 value
    scene.scale_kv(0.31, 23.7)
    prefix = scene.add(0, cached=730, count=1)[:45]
    for row in range(1, 4):
        scene.add(row, cached=720 + row, count=1, shared_blocks=prefix)
    scene.add(4, cached=0, count=1)
    scene.add(5, cached=131, count=18)
    scene.check()
    scene.assert_grouped()

    scene.bench.ops.rows.reset()
    scene.runs.clear()
    scene.scale_kv(1.7, 11.3)
    scene.add(0, cached=70, count=1)
    scene.check()


def test_many_short_prompts(make_bench):
    scene = Scene(make_bench, Heads(4, 2, 16))
    for row in range(12):
        scene.add(row, cached=row, count=2)
    scene.check()


def test_decode_splits_a_long_context(make_bench):
    scene = Scene(make_bench, Heads(3, 1, 16))
    for row, cached in enumerate([1000, 15, 16, 63, 64]):
        scene.add(row, cached, count=1)
    assert scene.check().kind != "cascade"


@pytest.mark.parametrize("prefills", [0, 1])
def test_rows_that_share_a_prefix(make_bench, prefills):
    scene = Scene(make_bench, Heads(8, 1, 16))
    prefix = scene.add(0, cached=730, count=1)[:45]
    for row in range(1, 10):  # more than one tile holds, and one that shares a little less
        scene.add(
            row, cached=720 + 21 * (row - 1), count=1, shared_blocks=prefix[: 45 - (row == 4)]
        )
    scene.add(10, cached=40, count=1)
    if prefills:
        scene.add(11, cached=720, count=3, shared_blocks=prefix)
    scene.check(done=[2])
    scene.assert_grouped()


def test_more_rows_than_the_card_takes_at_once(make_bench, runtime):
    """Each is then in one part, which merges its group's results without waiting for others."""
    rows = min(max(6 * runtime.device.processors // 8 + 1, 12), 160)
    scene = Scene(make_bench, Heads(16, 8, 16), rows=rows)
    prefix = scene.add(0, cached=322, count=1)[:20]
    for row in range(1, rows - 1):
        scene.add(row, cached=320 + row % 15, count=1, shared_blocks=prefix)
    scene.add(rows - 1, cached=40, count=1)
    assert scene.check().kind == ("cascade" if hasattr(scene.bench.mixer, "metadata") else "mixed")


def test_decoding_goes_on_past_the_room_of_its_tables(make_bench):
    scene = Scene(make_bench, Heads(2, 1, 16))
    if not hasattr(mixer := scene.bench.mixer, "metadata"):
        pytest.skip("only the Triton ops plan their attention")
    mixer.metadata.plan = Mock(wraps=mixer.metadata.plan)
    scene.add(0, cached=63, count=1)
    scene.add(1, cached=20, count=1)
    scene.check()
    for _ in range(ROOM + 1):
        scene.advance()
        scene.check()
    assert mixer.metadata.plan.call_count == 2

    del scene.runs[1]
    scene.bench.ops.rows.release(1)
    scene.advance()
    scene.add(1, cached=100, count=1)  # the same rows, but another request
    scene.check()
    del scene.runs[0]
    scene.advance()
    scene.check()


def test_drafts_attend_to_each_other_and_read_their_rows_context_once(make_bench):
    scene = Scene(make_bench, Heads(4, 2, 16))
    scene.add(0, cached=700, count=5, drafts=4)
    scene.add(1, cached=14, count=3, drafts=2)
    scene.add(2, cached=30, count=1)
    shape = scene.check()
    assert shape.kind == ("cascade" if hasattr(scene.bench.mixer, "metadata") else "mixed")


def test_a_prompt_after_a_long_cached_prefix(make_bench):
    scene = Scene(make_bench, Heads(4, 1, 64))
    scene.add(0, cached=700, count=90)
    scene.check()


def test_a_finished_row_writes_only_to_the_null_block(make_bench):
    scene = Scene(make_bench, Heads(4, 2, 64))
    scene.add(0, cached=20, count=1)
    scene.add(1, cached=300, count=1)
    scene.add(2, cached=5, count=9)
    scene.check(done=[1, 2])
