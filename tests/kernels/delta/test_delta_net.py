"""The gated delta net against its recurrence in fp64, and its bits under any cuts and drafts."""

import numpy as np
import pytest

from sluice.kernels.layers import Columns, Norm
from sluice.kernels.mixers.delta import TAPS, DeltaHeads, DeltaLayer
from sluice.kernels.op_sets import find_op_set
from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.row_states import RowStates
from sluice.kernels.state.rows import GRID, Bounds, Row, Step
from sluice.shared.speculation import Speculation
from tests.kernels.bench import Bench

SMALL, ODD = DeltaHeads(1, 2, 32, 16), DeltaHeads(2, 6, 16, 32)
QWEN = DeltaHeads(16, 32, 128, 128)
BOUNDS = Bounds(rows=4, context=512, block_size=16, tokens=128, speculation=Speculation(16))


class Net:
    """One layer on a workbench. Each row has its own inputs, and the test sets its lengths."""

    def __init__(self, runtime, op_set, dtype, heads, bounds=BOUNDS, length=100):
        options = {"dtype": dtype} if op_set == "triton" else {}
        ops = find_op_set(op_set)(runtime, bounds, [heads], 64, **options)
        self.bench = bench = Bench(runtime, ops, dtype, heads)
        self.heads, self.ops, self.runtime = heads, ops, runtime
        self.wide = heads.channels + heads.values * heads.value_width
        self.inputs = bench.random(bounds.rows, length, self.wide + 2 * heads.values)
        self.taps = bench.rounded(bench.random(heads.channels, 1, TAPS) / 2)
        self.log_rates = np.linspace(-6, 1.5, heads.values, dtype=np.float32)  # long memory to none
        self.bias, self.scale = bench.random(heads.values), bench.random(heads.value_width)
        layout = CacheLayout(16, dtype)
        layout.declare("keys", 1, 16)
        self.layer = DeltaLayer(
            heads,
            heads.declare_states(layout, "net", dtype),
            bench.tensor(self.taps),
            runtime.tensor(self.log_rates, "float32"),
            runtime.tensor(self.bias, "float32"),
            Norm(bench.tensor(self.scale), 1e-6),
        )
        states = RowStates(runtime.device, layout.states.values(), bounds.rows)
        self.pool = KvPool(runtime.device, layout, 0, states)
        self.computed, self.done = [0] * bounds.rows, set()
        for row in range(bounds.rows):
            self.start(row)

    def start(self, row, line=0, snapshot=None):
        """Start a row at a line, as an admission does. What it held before is left as NaN."""
        self.computed[row] = line
        for index, state in enumerate(self.layer.states):
            values = np.full(state.shape, 0 if state.snapshot else np.nan, NUMPY_TYPES[state.dtype])
            if snapshot and state.snapshot:
                values = snapshot[index]
            self.runtime.device.copy(self._address(state, row), values.ctypes.data, state.nbytes)
            self.runtime.device.synchronize()

    def held(self, row):
        """Read a row's states as bytes. The first two are its snapshot."""
        states = self.layer.states
        return [self.bench.read(self._address(s, row), s.nbytes, np.uint8) for s in states]

    def step(self, counts, drafts=None, right=0):
        """Run {row: tokens}, with {row: drafts} of which so many are right. Return outputs."""
        runs, inputs = [], []
        for row, count in counts.items():
            more, first = (drafts or {}).get(row, 0), self.computed[row]
            runs += [(row, count, first + count + n, n, more) for n in range(more + 1)]
            inputs.append(self.inputs[row, first : first + count + more].copy())
            inputs[-1][count + right :] *= -1
            self.ops.tables.write("rows", [first], row, Row.COMPUTED)
            self.ops.tables.write("rows", [row in self.done], row, Row.DONE)
            self.computed[row] += count
        rows, sizes, contexts, offsets, more = np.array(runs, np.int32).T
        starts = np.cumsum(sizes, dtype=np.int32) - sizes
        shape, _ = self.ops.stage(Step(rows, sizes, starts, contexts, False, False, offsets, more))
        padded = np.full((shape.tokens, self.inputs.shape[2]), np.nan)
        padded[: sizes.sum()] = np.concatenate(inputs)
        x, batch = self.bench.tensor(padded), self.ops.prepare(shape, self.pool)
        parts = Columns(x, 0, self.wide), Columns(x, self.wide, 2 * self.heads.values)
        self.bench.poison_outputs()
        out = self.runtime.download(self.bench.mixer.delta_net(batch, *parts, self.layer))
        *outputs, padding = np.split(out.astype(np.float64), np.cumsum([len(x) for x in inputs]))
        assert not padding.any()
        return dict(zip(counts, outputs, strict=True))

    def expected(self, row, length):
        """Take the recurrence token by token."""
        heads, inputs = self.heads, self.inputs[row, :length]
        raw = np.pad(inputs[:, : heads.channels], [(TAPS - 1, 0), (0, 0)])
        mixed = silu(sum(raw[n : n + length] * self.taps[:, 0, n] for n in range(TAPS)))
        *pair, values = np.split(mixed, heads.keys * heads.key_width * np.array([1, 2]), axis=1)
        pair = np.reshape(pair, (2, length, heads.keys, -1)).repeat(heads.group, axis=2)
        queries, keys = pair / np.sqrt((pair**2).sum(3, keepdims=True) + 1e-6)
        values, (b, a) = (
            values.reshape(length, heads.values, -1),
            np.hsplit(inputs[:, self.wide :], 2),
        )
        decays = np.exp(-np.exp(self.log_rates.astype(np.float64)) * np.logaddexp(0, a + self.bias))
        state, out = np.zeros((heads.values, heads.value_width, heads.key_width)), values.copy()
        for t in range(length):
            state *= decays[t, :, None, None]
            miss = values[t] - np.einsum("hvk,hk->hv", state, keys[t])
            state += np.einsum("h,hv,hk->hvk", 1 / (1 + np.exp(-b[t])), miss, keys[t])
            out[t] = np.einsum("hvk,hk->hv", state, queries[t]) * heads.key_width**-0.5
        out *= self.scale / np.sqrt((out**2).mean(2, keepdims=True) + 1e-6)
        return out.reshape(length, -1) * silu(inputs[:, heads.channels : self.wide])

    def errors(self, row, outputs):
        expected = self.expected(row, len(outputs))
        return np.linalg.norm(outputs - expected, axis=1) / np.linalg.norm(expected, axis=1)

    def _address(self, state, row):
        return self.pool.states.pointer(state).address + row * state.nbytes


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.fixture(params=["kernels-float32", "triton-bfloat16"])
def make_net(request, runtime):
    op_set, dtype = request.param.split("-")
    request.getfixturevalue("triton_runtime" if op_set == "triton" else "cpu_runtime")
    on_card = runtime.device.kind == "cuda" and dtype == "bfloat16"

    def make(heads=SMALL, **options):
        return Net(runtime, op_set, dtype, QWEN if on_card and heads is SMALL else heads, **options)

    return make


def assert_close(net, row, outputs):
    assert net.errors(row, outputs).max() < (2e-5 if net.bench.dtype == "float32" else 2e-2)


@pytest.mark.parametrize("make_net", ["kernels-float32", "triton-float32"], indirect=True)
def test_ragged_steps_follow_the_recurrence(make_net):
    net, outputs = make_net(ODD), {0: [], 2: [], 3: []}
    for counts in ({2: 1, 0: 37, 3: 15}, {3: 1, 2: 2}, {0: 12, 3: 1}):
        for row, out in net.step(counts).items():
            outputs[row].append(out)
    for row, parts in outputs.items():
        assert_close(net, row, np.concatenate(parts))


def test_a_run_of_one_token_again_and_again_stays_accurate(make_net):
    """Equal keys with beta near 1 and no decay are the worst case for the triangular system."""
    net = make_net()
    net.inputs[0] = net.inputs[0, 0]
    net.inputs[0, :, net.wide :] = np.repeat([8, -8], net.heads.values)
    assert_close(net, 0, net.step({0: 40})[0])


def test_cuts_and_other_rows_change_no_bit(make_net):
    net = make_net()
    whole, held = net.step({0: 66})[0], net.held(0)
    assert_close(net, 0, whole)
    net.inputs[1], parts = net.inputs[0], []
    # Decodes that end and start a chunk, and cuts within the convolution's reach of a line.
    for count, others in [(14, {}), (1, {2: 5}), (1, {}), (1, {2: 1}), (13, {}), (33, {3: 1})]:
        parts.append(net.step(others | {1: count})[1])
    parts += [net.step({1: 1, 2: 3})[1], net.step({1: 2})[1]]
    assert np.array_equal(np.concatenate(parts), whole)
    assert all(map(np.array_equal, net.held(1)[:2], held[:2]))


def test_a_snapshot_continues_with_the_same_bits(make_net):
    net = make_net()
    net.step({0: GRID + 5})
    net.inputs[1] = net.inputs[0]
    net.start(1, GRID, net.held(0))
    outputs = net.step({0: 4, 1: 9})
    assert np.array_equal(outputs[1][5:], outputs[0])


def test_drafts_give_the_same_bits_and_rejected_ones_leave_no_trace(make_net):
    net = make_net()
    whole, held = net.step({0: 2 * GRID})[0], net.held(0)
    net.inputs[1] = net.inputs[0]
    net.step({1: GRID - 8, 2: 3})
    for drafts, right, accepted in [(4, 2, 2), (6, 6, 3), (3, 3, 0), (16, 16, GRID - 2), (2, 0, 0)]:
        first, before = net.computed[1], net.held(1)
        out = net.step({2: 1, 1: 1, 3: 2}, {1: drafts, 2: 1}, right)[1]
        assert np.array_equal(out[: accepted + 1], whole[first : first + accepted + 1])
        assert np.isfinite(out).all()
        assert (first + 1) % GRID == 0 or np.array_equal(net.held(1)[0], before[0])
        net.computed[1] += accepted
    assert net.computed[1] == 2 * GRID
    assert all(map(np.array_equal, net.held(1)[:2], held[:2]))


def test_a_row_that_is_done_keeps_its_state(make_net):
    net = make_net()
    net.step({0: GRID - 1, 1: GRID - 1})
    net.done, before = {0, 1}, [net.held(0), net.held(1)]
    outputs = net.step({0: 1, 1: 20, 2: 2})
    assert not outputs[0].any() and not outputs[1].any()
    assert all(map(np.array_equal, net.held(0) + net.held(1), before[0] + before[1]))
    assert_close(net, 2, outputs[2])


def test_programs_take_turns_at_many_rows(triton_runtime, monkeypatch):
    from sluice.kernels.triton_ops.delta import mixer

    monkeypatch.setattr(mixer, "PREFILL_TURNS", 1)
    monkeypatch.setattr(mixer, "DECODE_TURNS", 1)
    monkeypatch.setattr(mixer.TritonDelta, "tuning", mixer.DeltaTuning(most_solvers=0))
    net = Net(triton_runtime, "triton", "float16", SMALL)
    for row, out in net.step({0: 1, 1: 3, 2: 1, 3: 18}).items():
        assert net.errors(row, out).max() < 3e-3
