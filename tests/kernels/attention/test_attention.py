"""The rope, the write to the pool and paged attention, against a slow fp64 reference.

The pool is NaN wherever nothing has been cached, and its blocks are handed out in random order.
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
from sluice.shared.speculation import Speculation


class Scene:
    def __init__(
        self,
        make_bench,
        heads,
        block_size=16,
        interleaved=False,
        normed=False,
        in_fp8=False,
        rows=12,
    ):
        self.bounds = Bounds(rows, 1024, block_size, 160, Speculation(4))
        self.bench = bench = make_bench(self.bounds, heads, cache_dtype=FP8 if in_fp8 else None)
        self.as_cached = fp8.narrow if in_fp8 else np.asarray
        self.heads, self.interleaved = heads, interleaved
        layout = CacheLayout(block_size, FP8 if in_fp8 else bench.dtype)
        _, keys, values, _ = (layout.declare(name, heads.kv, heads.width) for name in "akvz")
        self.pool = KvPool(bench.runtime.device, layout, 4096 // block_size)
        # [block, region, position, head, width]; the pool has heads before positions
        self.cache = np.full(
            (self.pool.num_blocks + 1, 4, block_size, heads.kv, heads.width), np.nan
        )
        self.free = (1 + bench.rng.permutation(self.pool.num_blocks)).tolist()
        angles = bench.rng.uniform(0, 7, (1024, heads.width // 2))
        self.rope = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        self.norms = [bench.random(heads.width) for _ in range(2 * normed)]
        rope = bench.runtime.tensor(self.rope, "float32")
        norms = (Norm(bench.tensor(weight), 0.1) for weight in self.norms)
        self.layer = AttentionLayer(heads, keys, values, rope, interleaved, *norms)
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
        for position in range(len(shared_blocks) * size, cached):
            kv = self.bench.random(2, self.heads.kv, self.heads.width)
            self.cache[blocks[position // size], 1:3, position % size] = self.as_cached(kv)
        self.bench.admit(row, [0] * (cached + count - drafts), blocks, cached)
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
        qkv = bench.random(shape.tokens, heads.queries + 2 * heads.kv, heads.width)
        qkv[:, -heads.kv :] *= self.value_size
        for _ in range(2):  # the second pass has poisoned outputs and used arrival counters
            bench.poison_outputs()
            batch = ops.prepare(shape, self.pool)
            queries = bench.mixer.rope_kv(
                batch, bench.tensor(qkv.reshape(shape.tokens, -1)), self.layer
            )
            out = bench.mixer.attention(batch, queries, self.layer)

        start = 0
        for row, (cached, count, blocks) in self.runs.items():
            tokens, start = slice(start, start + count), start + count
            if row not in done:
                bench.assert_close(out, self.reference(qkv[tokens], cached, blocks), tokens)
        after = bench.read(self.pool.memory.address, stored.shape, stored.dtype).astype(np.float64)
        tolerance = 1e-5 if bench.dtype == "float32" else 2e-2
        np.testing.assert_allclose(after.swapaxes(2, 3)[1:], self.cache[1:], tolerance, tolerance)
        return shape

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
        heads, size, outputs = self.heads, self.bounds.block_size, []
        for position, token in enumerate(qkv, cached):
            q, k, v = np.split(token, [heads.queries, heads.queries + heads.kv])
            if self.norms:
                q, k = (
                    x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1) * weight
                    for x, weight in zip((q, k), self.norms, strict=True)
                )
            q, k = self.rotate(q, position), self.rotate(k, position)
            stored = self.as_cached([k, v] / self.kv_scales)
            self.cache[blocks[position // size], 1:3, position % size] = stored
            keys, values = (
                np.concatenate(self.cache[blocks, region])[: position + 1].repeat(heads.group, 1)
                * self.kv_scales[region - 1]
                for region in (1, 2)
            )
            weights = np.exp(np.einsum("hd,phd->hp", q, keys) / np.sqrt(heads.width))
            outputs.append(np.einsum("hp,phd->hd", weights / weights.sum(1, keepdims=True), values))
        return np.array(outputs)

    def rotate(self, x, position):
        half = self.heads.width // 2
        a, b = (
            (np.s_[:, 0::2], np.s_[:, 1::2])
            if self.interleaved
            else (np.s_[:, :half], np.s_[:, half:])
        )
        turned = (x[a] + 1j * x[b]) * (self.rope[position, :half] + 1j * self.rope[position, half:])
        out = np.empty_like(x)
        out[a], out[b] = turned.real, turned.imag
        return out


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(8, 2, 128), {"normed": True}),
        (Heads(14, 2, 24), {"interleaved": True, "block_size": 5}),
        (Heads(2, 2, 16), {"block_size": 64}),
        (Heads(7, 1, 64), {"block_size": 5}),
        (Heads(4, 1, 32), {"in_fp8": True}),
    ],
    ids=["groups of 4", "ragged", "no grouping", "groups of 7", "in FP8"],
)
def test_a_mixed_batch(make_bench, heads, options):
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
    if metadata := getattr(scene.bench.mixer, "metadata", None):
        assert metadata._groups, "the rows were not grouped, so the cascade kernel went untested"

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
    if metadata := getattr(scene.bench.mixer, "metadata", None):
        assert metadata._groups, "the rows were not grouped, so the cascade kernel went untested"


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
    mixer.metadata.write = Mock(wraps=mixer.metadata.write)
    scene.add(0, cached=63, count=1)
    scene.add(1, cached=20, count=1)
    scene.check()
    for _ in range(ROOM + 1):
        scene.advance()
        scene.check()
    assert mixer.metadata.write.call_count == 2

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
