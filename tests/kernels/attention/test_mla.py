"""Latent attention and its sources of indices, against a slow fp64 reference that absorbs nothing.

Every step runs two layers, whose regions hold different values. The pool is NaN wherever nothing
has been cached, and its blocks are handed out in random order.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from sluice.kernels.layers import Columns, Linear, Norm
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds, Row
from sluice.shared.speculation import Speculation
from tests.interpreter import product_in_order

CREATE_DOT = "triton.runtime.interpreter.InterpreterBuilder.create_dot"
SMALL = LatentHeads(queries=3, plain=24, rope=8, value=20, rank=40)
PUBLISHED = LatentHeads(queries=72, plain=128, rope=64, value=128, rank=512)
INDEX_HEADS, EPS, SCALE = 16, 0.1, 0.17
BATCHES = {  # (cached, count) of each row
    "prefill": [(0, 14), (131, 2)],
    "decode": [(300, 1), (0, 1), (11, 1), (12, 1), (64, 1)],
    "mixed": [(150, 1), (10, 4), (0, 1), (15, 2)],
}


class Scene:
    def __init__(
        self, make_bench, heads=SMALL, size=12, block_size=16, interleaved=False, tokens=48
    ):
        self.bounds = Bounds(8, 1000, block_size, tokens, Speculation(4))
        self.bench = bench = make_bench(self.bounds, heads)
        self.heads, self.size, self.interleaved = heads, size, interleaved
        self.widths = {"latent": heads.rank + heads.rope, "index": 2 * heads.rope}
        angles = bench.rng.uniform(0, 7, (1000, heads.rope // 2))
        self.rope = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        self.layout = CacheLayout(block_size, bench.dtype)
        self.layers = [self._layer(name) for name in "ab"]
        self.pool = KvPool(bench.runtime.device, self.layout, 2048 // block_size)
        self.cache = np.full((self.pool.num_blocks + 1, self.layout.block_elements), np.nan)
        self.free = (1 + bench.rng.permutation(self.pool.num_blocks)).tolist()
        self.runs = {}

    def _layer(self, name):
        bench, heads, width = self.bench, self.heads, self.widths["index"]
        up = bench.random(heads.queries * (heads.plain + heads.value), heads.rank)
        up, norm = bench.rounded(up / heads.rank**0.5), bench.random(heads.rank)
        key_norm, key_bias = bench.random(2, width)
        latent, keys = (self.layout.declare(name + k, 1, n) for k, n in self.widths.items())
        rope = bench.runtime.tensor(self.rope, "float32"), self.interleaved
        return SimpleNamespace(
            up=up.reshape(heads.queries, -1, heads.rank),
            norm=norm,
            key_norm=key_norm,
            key_bias=key_bias,
            attention=LatentLayer(
                heads, latent, Norm(bench.tensor(norm), EPS), bench.tensor(up), *rope, SCALE
            ),
            indexer=Indexer(
                keys, Norm(bench.tensor(key_norm), EPS), bench.tensor(key_bias), *rope, self.size
            ),
        )

    def places(self, region, blocks, count):
        """Where a row's first positions are in `cache`."""
        block, offset = np.divmod(np.arange(count), self.bounds.block_size)
        first = region.offset + offset * region.width
        return np.array(blocks)[block, None], first[:, None] + np.arange(region.width)

    def add(self, cached, count, drafts=0):
        blocks = [self.free.pop() for _ in range(-(-(cached + count) // self.bounds.block_size))]
        for region in self.layout.regions.values():
            self.cache[self.places(region, blocks, cached)] = self.bench.random(
                cached, region.width
            )
        self.bench.admit(len(self.runs), [0] * (cached + count - drafts), blocks, cached)
        self.runs[len(self.runs)] = cached, count, blocks
        return blocks

    def stage(self, done=()):
        bench = self.bench
        if done:
            bench.stage({})
            for row in done:
                bench.ops.rows.tables.write("rows", [1], row, Row.DONE)
        self.shape, _ = bench.stage({row: count for row, (_, count, _) in self.runs.items()})
        stored = self.cache.astype(NUMPY_TYPES[bench.dtype])
        bench.runtime.device.copy(self.pool.memory.address, stored.ctypes.data, stored.nbytes)
        self.batch = bench.ops.prepare(self.shape, self.pool)

    def inputs(self):
        """The index's queries, key and weights, then attention's, as arrays and as `Columns`."""
        heads, width = self.heads, self.widths["index"]
        widths = [INDEX_HEADS * width, width, INDEX_HEADS]
        widths += [heads.queries * (heads.plain + heads.rope), heads.rank, heads.rope]
        values, ends = self.bench.random(self.shape.tokens, sum(widths)), np.cumsum(widths).tolist()
        tensor = self.bench.tensor(values)
        columns = [Columns(tensor, end - n, n) for end, n in zip(ends, widths, strict=True)]
        return np.split(values, ends[:-1], axis=1), columns

    def run(self, layer, source, columns):
        ops, indices = self.bench.mixer, None
        self.bench.poison_outputs()
        if source == "indexer":
            indices = ops.index(self.batch, *columns[:3], layer.indexer)
        elif source == "window":
            indices = ops.window(self.batch, self.size)
        return ops.latent_attention(self.batch, *columns[3:], indices, layer.attention)

    def check(self, source, done=()):
        """Run a step, and compare its outputs and the whole pool."""
        self.stage(done)
        for layer in self.layers:
            values, columns = self.inputs()
            out, start = self.run(layer, source, columns), 0
            for row, (cached, count, blocks) in self.runs.items():
                run, start = slice(start, start + count), start + count
                if row not in done:
                    tokens = list(enumerate(zip(*(x[run] for x in values), strict=True), cached))
                    expected = np.array(list(self.reference(layer, source, tokens, blocks)))
                    self.bench.assert_close(out, expected, run)
        dtype = self.bench.dtype
        after = self.bench.read(self.pool.memory.address, self.cache.shape, NUMPY_TYPES[dtype])
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(after.astype(float)[1:], self.cache[1:], tolerance, tolerance)

    def reference(self, layer, source, tokens, blocks):
        heads = self.heads
        for position, (*_, compressed, rope_key) in tokens:
            normed = compressed / np.sqrt((compressed**2).mean() + EPS) * layer.norm
            line = np.append(normed, self.rotate(rope_key, position))
            lines = self.cached_with(line, layer.attention.latent, blocks, position)
        expanded = np.tensordot(layer.up, lines[:, : heads.rank], (2, 1))
        keys, values = np.split(expanded, [heads.plain], axis=1)
        for position, token in tokens:
            seen = np.arange(position + 1)[-self.size if source == "window" else 0 :]
            if source == "indexer":
                seen = self.choose(layer, *token[:3], blocks, position)
            plain, rotated = np.split(token[3].reshape(heads.queries, -1), [heads.plain], axis=1)
            scores = (plain[:, None] @ keys)[:, 0]
            scores += self.rotate(rotated, position) @ lines[:, heads.rank :].T
            weights = np.exp(SCALE * scores) * np.isin(np.arange(len(lines)), seen)
            yield (values @ (weights / weights.sum(1, keepdims=True))[..., None])[..., 0]

    def choose(self, layer, queries, key, weights, blocks, position):
        key = (key - key.mean()) / np.sqrt(key.var() + EPS) * layer.key_norm + layer.key_bias
        keys = self.cached_with(self.rotate(key, position), layer.indexer.keys, blocks, position)
        queries = self.bench.rounded(self.rotate(queries.reshape(INDEX_HEADS, -1), position))
        scores = np.array([weights @ np.maximum(queries @ key, 0) for key in keys])
        return np.argsort(-scores, kind="stable")[: self.size]

    def cached_with(self, line, region, blocks, position):
        block, columns = self.places(region, blocks, position + 1)
        self.cache[block[-1], columns[-1]] = self.bench.rounded(line)
        return self.cache[block, columns]

    def rotate(self, x, position):
        half = self.heads.rope // 2
        columns = np.arange(2 * half)
        a, b = columns.reshape(half, 2).T if self.interleaved else columns.reshape(2, half)
        turn = self.rope[position, :half] + 1j * self.rope[position, half:]
        turned, out = (x[..., a] + 1j * x[..., b]) * turn, x.copy()
        out[..., a], out[..., b] = turned.real, turned.imag
        return out


@pytest.mark.parametrize("source", ["indexer", "window", "dense"])
@pytest.mark.parametrize("batch", BATCHES)
def test_outputs_and_cache_contents(make_bench, batch, source):
    scene = Scene(
        make_bench, block_size=5 if batch == "mixed" else 16, interleaved=batch == "mixed"
    )
    for cached, count in BATCHES[batch]:
        scene.add(cached, count)
    scene.check(source)


@pytest.mark.parametrize("source", ["indexer", "dense"])
@pytest.mark.parametrize("count", [1, 40])
def test_the_published_head_sizes(make_bench, source, count):
    scene = Scene(make_bench, PUBLISHED, size=520)
    if hasattr(scene.bench.ops, "launch") and scene.bench.runtime.device.kind != "cuda":
        pytest.skip("the interpreter would take minutes")
    scene.add(630, 1)
    scene.add(490 if count > 1 else 0, count)
    scene.check(source)


def test_a_window_that_covers_the_context_equals_dense_attention(make_bench):
    scene = Scene(make_bench, size=1000)
    scene.add(90, 1)
    scene.add(3, 6)
    scene.stage()
    _, columns = scene.inputs()
    dense, windowed = (
        scene.bench.runtime.download(scene.run(scene.layers[1], source, columns))[:7].astype(float)
        for source in ("dense", "window")
    )
    assert np.isfinite(dense).all()
    np.testing.assert_allclose(windowed, dense, 1e-5, 1e-6)


def test_an_index_topk_beyond_the_context_takes_no_more_memory(make_bench):
    scene = Scene(make_bench, size=1 << 40)
    scene.add(30, 2)
    scene.check("indexer")


@pytest.mark.parametrize("kinds", [1, 3])
def test_tied_scores_go_to_the_earlier_tokens(make_bench, kinds):
    scene = Scene(make_bench)
    blocks = scene.add(700, 2)
    for layer in scene.layers:
        keys = 4 * np.eye(kinds, scene.widths["index"]) * (kinds > 1)  # their products are exact
        scene.cache[scene.places(layer.indexer.keys, blocks, 700)] = keys[np.arange(700) % kinds]
    scene.check("indexer")


def test_drafts_attend_to_each_other(make_bench):
    scene = Scene(make_bench)
    scene.add(30, 4, drafts=3)
    scene.check("indexer")


def test_a_finished_row_writes_only_to_the_null_block(make_bench):
    scene = Scene(make_bench)
    for cached, count in [(20, 1), (40, 1), (5, 3)]:
        scene.add(cached, count)
    scene.check("indexer", done=[1, 2])


@pytest.mark.parametrize("source", ["indexer", "dense"])
def test_scores_are_made_in_slices(make_bench, monkeypatch, source):
    scene = Scene(make_bench)
    if hasattr(scene.bench.ops, "launch"):
        monkeypatch.setattr("sluice.kernels.triton_ops.mla.mixer.SLICE_SCORES", 3100)
    else:
        monkeypatch.setattr("sluice.kernels.reference.mla.SLICE_ELEMENTS", 400)
    scene.add(40, 4)
    scene.add(20, 5)
    scene.check(source)


@pytest.mark.parametrize("source", ["indexer", "dense"])
@pytest.mark.parametrize("heads", [SMALL, PUBLISHED], ids=["small", "published"])
def test_a_tokens_bits_do_not_depend_on_its_step(make_bench, runtime, monkeypatch, heads, source):
    """In a prompt one program folds a token's segments. Alone, each has a program."""
    on_card, mixer = runtime.device.kind == "cuda", "sluice.kernels.triton_ops.mla.mixer"
    if heads == PUBLISHED and not on_card:
        pytest.skip("only a card has other kernels for them")
    cached, count = (330, 640) if on_card else (60, 8)
    scene = Scene(make_bench, heads, size=cached + count - 30, tokens=640)
    bench, layer = scene.bench, scene.layers[0]
    if type(bench.ops).__name__ == "PaddleOps":
        pytest.skip("Paddle's matmul follows the batch")
    if hasattr(bench.ops, "launch") and not on_card:
        monkeypatch.setattr(CREATE_DOT, product_in_order)
        for name, value in {"SHORTEST_SEGMENT": 16, "MOST_SEGMENTS": 3, "MOST_WAVES": 0}.items():
            monkeypatch.setattr(f"{mixer}.{name}", value)
    blocks = scene.add(cached, count)
    scene.stage()
    _, columns = scene.inputs()
    together = bench.runtime.download(scene.run(layer, source, columns))
    assert np.isfinite(together[:count].astype(float)).all()
    for token in range(count - 1, 0, -37):
        bench.ops.rows.reset()
        bench.admit(1, [0] * (cached + token + 1), blocks, cached + token)
        scene.batch = bench.ops.prepare(bench.stage({1: 1})[0], scene.pool)
        one = [x._replace(of=x.of[token : token + 1]) for x in columns]
        alone = bench.runtime.download(scene.run(layer, source, one))
        assert alone.tobytes() == together[token].tobytes()


def test_a_projection_is_cut_up_and_normed(make_bench):
    bench = make_bench(heads=SMALL)
    x, weight, scale = bench.random(5, 32), bench.random(70, 32), bench.random(40)
    _, middle, _ = bench.mixer.project(bench.tensor(x), Linear(bench.tensor(weight)), (9, 40, 21))
    expected = (x @ weight.T)[:, 9:49]
    expected *= scale / np.sqrt((expected**2).mean(1, keepdims=True) + EPS)
    bench.assert_close(bench.mixer.norm(middle, Norm(bench.tensor(scale), EPS)), expected)
