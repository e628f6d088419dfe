"""Launches the 4-bit matmuls, for a dense layer or for a mixture of experts."""

from collections.abc import Callable
from typing import NamedTuple

import triton

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Experts, Linear
from sluice.kernels.ops import Input, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.four_bit import tuning
from sluice.kernels.triton_ops.four_bit.hopper_matmul import describe, hopper_four_bit
from sluice.kernels.triton_ops.four_bit.matmul import four_bit_matmul, widen
from sluice.kernels.triton_ops.four_bit.sort import reorder_columns, sort_pairs
from sluice.kernels.triton_ops.four_bit.tuning import FourBitTile
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.epilogue import epilogue_of
from sluice.kernels.triton_ops.linear.matmul import Matmul
from sluice.kernels.triton_ops.linear.tuning import MatmulTile, tune_matmul
from sluice.kernels.triton_ops.moe.routing import ExpertPairs
from sluice.shared.errors import SluiceError

BAND = 8  # tiles of tokens that go through the weight together, to share the L2 cache
COPIED = 8192  # elements for each program that copies an input
MOST_TILE_TOKENS = 256


class TokenTiles(NamedTuple):
    """A step's tokens or pairs, cut into tiles. `tiles.py` has the tables of experts."""

    tokens: int
    length: int  # in tiles, some of which may be spare
    experts: int = 1
    tiles: Tensor | None = None
    pairs: Tensor | None = None


class FourBitMatmul:
    """Does for a `FourBitWeight` what `Matmul` and `mix_experts` do for other weights."""

    def __init__(self, launch: Launcher, buffer: Buffers, plain: Matmul) -> None:
        self.launch = launch
        self.buffer = buffer
        self._plain = plain
        self._device, self._in_fp32 = plain.device, plain.in_fp32

    def tile(self, x: Input, linear: Linear, may_split: bool = False) -> MatmulTile:
        """Choose a dense layer's tile: that of the 16-bit matmul, if the weight is widened."""
        tokens, weight = x.shape[0], linear.weight
        splits = tuning.count_splits(weight) if may_split else 1
        if tuning.is_widened(tokens, weight) and not self._in_fp32:
            return tune_matmul(self._device, tokens, tuning.as_widened(weight), splits, False)
        return tuning.tune_dense(self._device, tokens, weight, splits, self._in_fp32)

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        linear: Linear,
        tile: MatmulTile,
        token_scales: Tensor | None = None,
    ) -> None:
        """Multiply x by a dense layer's weight into `out`, gated if that has half the outputs."""
        tokens, (rows, inputs) = out.shape[-2], linear.weight.shape
        if (order := linear.weight.order) is not None:
            source = x if linear.weight.gathered is None else linear.weight.gathered
            x, size = self.buffer("reordered", tokens, inputs), 1 if tokens <= 32 else 16
            self._reorder(x, source, order, size, TokenTiles(tokens, triton.cdiv(tokens, size)))
            x = self.buffer.to_whole_tiles(x, tile)
        if isinstance(tile, FourBitTile):
            self._multiply(
                out, x, linear, tile, TokenTiles(tokens, triton.cdiv(tokens, tile.tokens))
            )
            return
        widen(self.launch, wide := self.buffer(f"wide {rows}", rows, inputs, rows), linear.weight)
        self._plain(out, x, linear._replace(weight=wide), tile)

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        shared: Tensor | None,
        routed: ExpertPairs,
        delta_of: Callable[[Tensor, Linear, bool], Tensor | None],
    ) -> SplitKPartials:
        """`delta_of` is that of `mix_experts`, and is also told whether x is sorted."""
        (tokens, hidden), count, chosen = x.shape, experts.routing.experts, experts.routing.chosen
        pairs, most = chosen * tokens, chosen * self.buffer.most_tokens + MOST_TILE_TOKENS
        device, layers = self._device, (experts.gate_up, experts.down)
        if not all(isinstance(one.weight, FourBitWeight) for one in layers):
            raise SluiceError(
                f"The experts of layer {experts.layer} are in {layers[0].format.name} and "
                f"{layers[1].format.name}. On a card, all or none of their weights are in 4 bits."
            )
        tiles = [
            tuning.tune_experts(device, pairs, count, one.weight, self._in_fp32) for one in layers
        ]
        delta = delta_of(x, experts.gate_up, False)
        size, begun = tiles[0].tokens, min(pairs, count)
        if routed.members is None and all(one.weight.order is None for one in layers):
            cut = TokenTiles(tokens, chosen, count, routed.counts)
        else:
            needed = begun + (pairs - begun) // size
            table = self.buffer(f"tiles of {count}", needed, 3, most, "int32")
            places = self.buffer("sorted pairs", pairs, 1, most, "int32")
            cut = TokenTiles(tokens, needed, count, table, places)
            x = self._sort(self.buffer("sorted tokens", pairs, hidden, most), x, routed, size, cut)

        gated = self.buffer("sorted gated", pairs, experts.down.weight.shape[1], most)
        partials = self.buffer("experts down", pairs, hidden, chosen * self.buffer.most_tokens)
        weighing = routed.weights, shared, routed.shared_weights
        for out, source, linear, tile in zip(
            (gated, partials), (x, gated), layers, tiles, strict=True
        ):
            if out is partials:
                delta = delta_of(gated, linear, True)
            if (order := linear.weight.order) is not None:
                plain, source = source, self.buffer("reordered pairs", pairs, source.shape[1], most)
                self._reorder(source, plain, order, size, cut)
            self._multiply(
                out, source, linear, tile, cut, delta, *(() if out is gated else weighing)
            )
        return partials.view([chosen, tokens, hidden])

    def _sort(
        self, out: Tensor, x: Tensor, routed: ExpertPairs, size: int, cut: TokenTiles
    ) -> Tensor:
        width, columns = x.shape[1], COPIED // size
        self.launch(
            sort_pairs, (triton.cdiv(width, columns), cut.length), out, cut.tiles,
            cut.pairs, x, routed.counts, routed.members, cut.tokens, cut.experts,
            self.buffer.most_tokens, width, size, columns,
        )  # fmt: skip
        return out

    def _reorder(self, out: Tensor, x: Tensor, order: Tensor, size: int, cut: TokenTiles) -> None:
        width, columns = out.shape[1], min(COPIED // size, 512)
        self.launch(
            reorder_columns, (cut.length, triton.cdiv(width, columns)), out, x, order,
            cut.tiles, cut.pairs, cut.tokens, width, order.shape[0] // cut.experts, size, columns,
        )  # fmt: skip

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        linear: Linear,
        tile: FourBitTile,
        cut: TokenTiles,
        delta: Tensor | None = None,
        shares: Tensor | None = None,
        shared: Tensor | None = None,
        shared_weights: Tensor | None = None,
    ) -> None:
        weight, outputs = linear.weight, out.shape[-1]
        rows, inputs = weight.shape[0] // cut.experts, weight.shape[1]
        row_tiles = triton.cdiv(rows, tile.rows)
        work, band = cut.length * row_tiles * tile.splits, BAND if tile.tokens >= 64 else 1
        common = (
            weight.factors, linear.bias, cut.tiles, cut.pairs, shares, shared, shared_weights,
            delta, epilogue_of(linear), cut.tokens, outputs, cut.length, row_tiles, tile.splits,
        )  # fmt: skip
        constants = weight.format.kind, weight.format.group, rows != outputs, tile.folds, band
        if not tile.programs:
            self.launch(
                four_bit_matmul, (work,), out, x, weight.codes, weight.scales, *common, inputs,
                *constants, tile.tokens, tile.rows, tile.columns,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            return
        x = self.buffer.extended(x, x.shape[0] + tile.tokens)  # TMA is slow at padding
        turns = triton.cdiv(inputs, tile.splits * tile.folds * tile.columns)
        self.launch(
            hopper_four_bit, (min(work, tile.programs),), out,
            *describe(x, weight, outputs, rows != outputs, tile), *common, turns,
            *constants, tile.stages, tile.step, tile.consumers, tile.by_warp, tile.registers,
            num_warps=tile.warps, maxnreg=tile.registers,
        )  # fmt: skip
