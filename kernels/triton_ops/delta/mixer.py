"""The gated delta net as Triton launches: four for a step that only decodes, and else five."""

from typing import Any, NamedTuple

import triton

from sluice.kernels.layers import Columns
from sluice.kernels.mixers.delta import DeltaHeads, DeltaLayer
from sluice.kernels.runtime.base import NUMPY_TYPES, Pointer, Tensor
from sluice.kernels.state.rows import GRID, Step
from sluice.kernels.triton_ops.delta.convolve import convolve_delta
from sluice.kernels.triton_ops.delta.finish import finish_delta
from sluice.kernels.triton_ops.delta.scan import delta_decode, delta_prefill
from sluice.kernels.triton_ops.delta.solve import solve_delta
from sluice.kernels.triton_ops.delta.spans import SpanColumn, most_chunks, plan_spans
from sluice.kernels.triton_ops.mixer import TritonBatch, TritonMixer

# A mixed step's shape does not tell its spans, so this many sets of programs take turns at them.
PREFILL_TURNS, DECODE_TURNS = 16, 64
NORMED = 1024  # outputs in one program of the norm


class DeltaTuning(NamedTuple):
    """The kernels' tiles. None of them changes a bit."""

    convolve_columns: int = 1024
    convolve_stages: int = 4
    most_solvers: int = 2048  # about what a card runs at once. Beyond, a group shares a program
    prefill_rows: int = 64
    prefill_warps: int = 4
    prefill_stages: int = 4
    decode_rows: int = 64
    decode_warps: int = 4
    decode_slice: int = 32
    decode_registers: int = 128  # with fewer, a program's loads wait for each other
    rows_ahead: int = 32768  # of states, fetched early: about what a card's programs hold at once


class TritonDelta(TritonMixer[DeltaHeads]):
    """The Triton form of the gated delta net."""

    tuning = DeltaTuning()

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        return {
            self.named("totals"): (3, 1),
            self.named("spans"): (self.ops.bounds.rows, SpanColumn.WIDTH),
            self.named("owners"): (self._most_chunks, 1),
        }

    def plan(self, step: Step, tokens: int) -> bool:
        for name, values in zip(("totals", "spans", "owners"), plan_spans(step), strict=True):
            self.ops.tables.write(self.named(name), values)
        return False

    def delta_net(
        self, batch: TritonBatch, wide: Columns, narrow: Columns, layer: DeltaLayer
    ) -> Tensor:
        heads = self.spec
        out = self.ops.buffer("delta", batch.shape.tokens, heads.values * heads.value_width)
        self.convolve(batch, wide, layer)
        self.solve(batch, narrow, layer)
        if batch.shape.kind == "mixed":
            self.prefill(batch, out, layer)
        self.decode(batch, out, layer)
        self.finish(batch, out, wide, narrow, layer)
        return out

    def convolve(self, batch: TritonBatch, wide: Columns, layer: DeltaLayer) -> None:
        heads, (_, tail, recent, _) = self.spec, self._states(batch, layer)
        columns = min(self.tuning.convolve_columns, triton.next_power_of_2(heads.channels))
        self.ops.launch(
            convolve_delta, (triton.cdiv(heads.channels, columns), self._chunk_turns(batch)),
            *self._convolved(batch, layer), self._pointer(wide), tail, recent, layer.convolution,
            *self._tables("totals", "spans", "owners"), wide.of.shape[1], heads.input_width,
            heads.channels, columns, self.tuning.convolve_stages,
            num_warps=max(columns // 256, 1), num_stages=1,
        )  # fmt: skip

    def solve(self, batch: TritonBatch, narrow: Columns, layer: DeltaLayer) -> None:
        heads, turns = self.spec, self._chunk_turns(batch)
        members = heads.group if turns * heads.values > self.tuning.most_solvers else 1
        self.ops.launch(
            solve_delta, (heads.values // members, turns), *self._solutions(),
            *self._convolved(batch, layer), self._pointer(narrow),
            batch.pool.states.pointer(layer.states.recent), layer.log_rates, layer.decay_bias,
            *self._tables("totals", "spans", "owners"), members, narrow.of.shape[1],
            heads.input_width, *self._sizes, num_warps=1, num_stages=1,
        )  # fmt: skip

    def prefill(self, batch: TritonBatch, out: Tensor, layer: DeltaLayer) -> None:
        tuning, turns = self.tuning, self._turns(batch, PREFILL_TURNS)
        tile = tuning.prefill_rows, tuning.prefill_warps, tuning.prefill_stages
        self._scan(delta_prefill, batch, out, layer, turns, *tile)

    def decode(self, batch: TritonBatch, out: Tensor, layer: DeltaLayer) -> None:
        tuning, turns = self.tuning, self._turns(batch, DECODE_TURNS)
        columns = min(tuning.decode_slice, self.spec.key_width)
        ahead = tuning.rows_ahead // (self.spec.values * self.spec.value_width)
        registers = tuning.decode_registers if self.ops.dtype == "bfloat16" else None
        tile = tuning.decode_rows, tuning.decode_warps, columns, ahead
        self._scan(delta_decode, batch, out, layer, turns, *tile, registers=registers)

    def finish(
        self, batch: TritonBatch, out: Tensor, wide: Columns, narrow: Columns, layer: DeltaLayer
    ) -> None:
        heads = self.spec
        normed = min(max(NORMED // heads.value_width, 1), triton.next_power_of_2(heads.values))
        parts = triton.cdiv(heads.values, normed)
        _, tail, recent, _ = self._states(batch, layer)
        self.ops.launch(
            finish_delta, (batch.shape.tokens, parts), out, *self._convolved(batch, layer),
            self._pointer(wide), self._pointer(narrow), tail, recent, layer.norm.weight,
            self.ops.tables["token_rows"].pointer, *self._tables("totals", "spans"),
            layer.norm.eps, wide.of.shape[1], narrow.of.shape[1], heads.input_width,
            heads.channels, heads.values, heads.value_width,
            normed, triton.next_power_of_2(triton.cdiv(heads.channels, parts)),
            triton.next_power_of_2(narrow.width), num_stages=1,
        )  # fmt: skip

    def _scan(
        self, kernel: Any, batch: TritonBatch, out: Tensor, layer: DeltaLayer,
        turns: int, rows: int, warps: int, *options: int, registers: int | None = None,
    ) -> None:  # fmt: skip
        rows = min(rows, self.spec.value_width)
        self.ops.launch(
            kernel, (self.spec.values * self.spec.value_width // rows, turns), out,
            batch.pool.states.pointer(layer.states.state), *self._convolved(batch, layer),
            *self._solutions(), *self._tables("totals", "spans"), *self._sizes, rows, *options,
            num_warps=min(warps, rows // 16), num_stages=1, maxnreg=registers,
        )  # fmt: skip

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.spec.keys, self.spec.group, self.spec.key_width, self.spec.value_width

    @property
    def _most_chunks(self) -> int:
        return most_chunks(self.ops.bounds.tokens, self.ops.bounds.rows)

    def _turns(self, batch: TritonBatch, if_mixed: int) -> int:
        spans = min(batch.shape.tokens, self.ops.bounds.rows)
        return min(spans, if_mixed) if batch.shape.kind == "mixed" else spans

    def _tables(self, *names: str) -> list[Pointer]:
        """Point to some of this mixer's tables, and then to the row state."""
        return [self.ops.tables[name].pointer for name in (*map(self.named, names), "rows")]

    def _chunk_turns(self, batch: TritonBatch) -> int:
        whole = batch.shape.tokens // GRID if batch.shape.kind == "mixed" else 0
        return whole + self._turns(batch, DECODE_TURNS)

    def _convolved(self, batch: TritonBatch, layer: DeltaLayer) -> tuple[Pointer, Tensor]:
        """Point to the rows' own convolved chunks, and to a buffer for the step's later ones."""
        spilled = self.ops.buffer("delta chunks", 1, GRID * self.spec.channels, self._most_chunks)
        return batch.pool.states.pointer(layer.states.mixed), spilled

    def _solutions(self) -> tuple[Tensor, Tensor]:
        """View the buffers that `solve.py` fills."""
        buffer, tokens, most = self.ops.buffer, self.spec.values * GRID, self._most_chunks
        return (
            buffer("delta solved", 1, 2 * tokens * GRID, most),
            buffer("delta factors", 1, 3 * tokens, most, "float32"),
        )

    def _states(self, batch: TritonBatch, layer: DeltaLayer) -> list[Pointer]:
        return [batch.pool.states.pointer(state) for state in layer.states]

    def _pointer(self, x: Columns) -> Pointer:
        dtype = self.ops.dtype
        return Pointer(x.of.data_ptr() + x.start * NUMPY_TYPES[dtype].itemsize, dtype)
