"""The adapters' side of Triton's op set: the step's tiles, and the kernels' launches."""

import math
from collections.abc import Callable

import numpy as np
import triton
import triton.language as tl

from sluice.kernels.layers import Columns, Experts, Linear, LoraTarget
from sluice.kernels.ops import Input, SplitKPartials
from sluice.kernels.runtime.base import NUMPY_TYPES, Pointer, Tensor
from sluice.kernels.state.adapters import AdapterState, HeadFactor, TokenView
from sluice.kernels.state.rows import Rows, expand
from sluice.kernels.triton_ops.buffers import Buffers
from sluice.kernels.triton_ops.launch import Launcher
from sluice.kernels.triton_ops.linear.epilogue import epilogue_of
from sluice.kernels.triton_ops.linear.quantize import with_scales
from sluice.kernels.triton_ops.linear.split_k import splits_of
from sluice.kernels.triton_ops.lora import dense, hopper
from sluice.kernels.triton_ops.lora.experts import lora_experts
from sluice.kernels.triton_ops.lora.heads import lora_heads
from sluice.kernels.triton_ops.lora.tuning import (
    FEW_TOKENS,
    LoraTile,
    split_of,
    tune_lora,
    widest_tile,
)
from sluice.kernels.triton_ops.mla.inputs import input_slice
from sluice.kernels.triton_ops.moe.routing import ExpertPairs
from sluice.kernels.triton_ops.step.elementwise import add_partials

EXPERT_TOKENS = 16


class TritonAdapters(AdapterState):
    """Launches the LoRA kernels over the current view."""

    def __init__(
        self, rows: Rows, launch: Launcher, buffer: Buffers, flush: Callable[[], None]
    ) -> None:
        bounds, device = rows.bounds, buffer.runtime.device
        super().__init__(device, rows.tables, bounds.lora, bounds.rows, buffer.dtype, flush)
        self._launch = launch
        self._buffer = buffer
        self._rank = max(triton.next_power_of_2(self.bounds.rank), 16)
        self._itemsize = NUMPY_TYPES[self.dtype].itemsize
        self._on_hopper = device.capability[0] == 9 and self._itemsize == 2
        self._columns = min(widest_tile(self._rank, self._itemsize), 128)  # for experts and heads

    def shrink(self, x: Input, target: LoraTarget | None) -> SplitKPartials | None:
        """Multiply a layer's input by A, for `expand`. None if the step has no adapter there."""
        if not (target := self.active(target)):
            return None
        (tokens, inputs), buffer = x.shape, self._buffer
        tile, (splits, share) = self._tile(tokens), split_of(inputs)
        width = len(target.widths) * self._rank
        columns = math.gcd(tile.inputs, share // (tile.shrink_warps if self._on_hopper else 1))
        low = buffer(
            f"lora {splits}", splits * tokens, width, splits * buffer.most_tokens, "float32"
        )
        low = low.view([splits, tokens, width])
        self._launch(
            hopper.hopper_shrink if self._on_hopper else dense.lora_shrink,
            (splits * width // tile.lines, self._count_tiles(tokens)), low,
            *with_scales(x), *self._pointers("lora tiles", "lora order"), target.first, tokens,
            self._sizes(target, inputs, tile.tokens, columns), splits, share, tile.lines,
            num_warps=tile.shrink_warps, maxnreg=tile.registers[0],
        )  # fmt: skip
        if tokens > FEW_TOKENS and splits > 1:  # or each of many programs would add them again
            add_partials(self._launch, total := buffer("lora", tokens, width), low)
            return total
        return low

    def expand(
        self,
        out: Tensor | Pointer,
        base: SplitKPartials | Pointer,
        low: SplitKPartials,
        linear: Linear,
        stride: int = 0,
    ) -> None:
        """Add the delta to the layer's result `base`, and gate or cap that into `out`.

        With a `stride`, the two are one pointer to some columns of a wider tensor.
        """
        target = linear.lora
        assert target
        tokens, widths = low.shape[-2], target.widths
        is_gated = not stride and out.shape[-1] != base.shape[-1]  # type: ignore[union-attr]
        tile, align = self._tile(tokens), math.gcd(16, *widths)
        columns = tile.outputs // (1 + is_gated)
        blocks = sum(triton.cdiv(width, columns) for width in widths[is_gated:])
        self._launch(
            hopper.hopper_expand if self._on_hopper else dense.lora_expand,
            (blocks, self._count_tiles(tokens)), out, base, low,
            *self._pointers("lora tiles", "lora order"), target.first, tokens, epilogue_of(linear),
            self._sizes(target, 0, tile.tokens, columns),
            tuple(tl.constexpr(width // align) for width in widths), align, stride or sum(widths),
            1 if stride else splits_of(base), splits_of(low), is_gated,
            num_warps=tile.expand_warps, maxnreg=tile.registers[1],
        )  # fmt: skip

    def add_to_router(self, x: Tensor, experts: Experts, logits: Tensor, stride: int) -> None:
        """Add to the first split of the router's logits, and of the shared gate's after them."""
        for target, start in (
            (experts.router_lora, 0),
            (experts.gate_lora, experts.routing.experts),
        ):
            if (low := self.shrink(x, target)) is not None:
                at = Pointer(logits.data_ptr() + 4 * start, "float32")
                self.expand(at, at, low, Linear(None, lora=target), stride)

    def add_by_head(
        self,
        out: Tensor,
        x: Columns,
        target: LoraTarget | None,
        heads: int,
        factors: tuple[HeadFactor, HeadFactor],
    ) -> None:
        """Add to the first columns of each head of `out`, from the first of each head of x."""
        if target := self.active(target):
            tokens, width = out.shape
            self._launch(
                lora_heads, (heads, self._count_tiles(tokens)), input_slice(Columns(out, 0, width)),
                input_slice(x), *self._pointers("lora tiles", "lora order"), target.first,
                self._sizes(target, 0, self._tile(tokens).tokens, self._columns),
                *(HeadFactor._make(map(tl.constexpr, factor)) for factor in factors), heads,
                num_stages=2,
            )  # fmt: skip

    def expert_delta(
        self,
        experts: Experts,
        groups: ExpertPairs,
        tokens: int,
        x: Tensor,
        linear: Linear,
        is_sorted: bool = False,
    ) -> Tensor | None:
        """Compute the delta of the experts' gate_up or down for each pair, if there can be one."""
        if not (target := self.active(linear.lora)):
            return None
        count, chosen, most = target.experts, experts.routing.chosen, self._buffer.most_tokens
        pairs, begun = chosen * tokens, min(chosen * tokens, count)
        out = self._buffer("experts' delta", pairs, sum(target.widths), chosen * most)
        sizes = self._sizes(target, x.shape[1], EXPERT_TOKENS, self._columns)
        self._launch(
            lora_experts, (len(target.widths), begun + (pairs - begun) // EXPERT_TOKENS), out, x,
            *self._pointers("lora slots"), groups.counts, groups.members, target.first, tokens,
            sizes, count, most, target.widths[0], is_sorted, num_warps=4, num_stages=3,
        )  # fmt: skip
        return out

    def _write(self, view: TokenView, slots: np.ndarray) -> None:
        super()._write(view, slots)
        size, counts = self._tile(len(slots)).tokens, np.bincount(slots + 1)
        owner, index = expand(-(-counts // size))
        firsts, left = (np.cumsum(counts) - counts)[owner], counts[owner] - index * size
        tiles = np.zeros((self._count_tiles(len(slots)), 3), np.int32)
        tiles[: len(owner)] = np.stack([owner - 1, firsts + index * size, left.clip(max=size)], 1)
        self.tables.write("lora tiles", tiles, view)
        self.tables.write("lora order", np.argsort(slots, kind="stable"), view)

    def _tile(self, tokens: int) -> LoraTile:
        return tune_lora(tokens, self._rank, self._itemsize, self._on_hopper)

    def _count_tiles(self, tokens: int) -> int:
        """The most tiles that so many tokens can need, over all slots and the base model."""
        begun = min(tokens, self.bounds.slots + 1)
        return begun + (tokens - begun) // self._tile(tokens).tokens

    def _pointers(self, *tables: str) -> list[Pointer]:
        by_view = (Pointer(self.address(table), "int32") for table in tables)
        store = Pointer(self.memory.address, self.dtype)
        return [store, self.tables["lora parts"].pointer, *by_view]

    def _sizes(self, target: LoraTarget, inputs: int, tokens: int, columns: int) -> dense.LoraSizes:
        sizes = self.bounds.parts, len(target.widths), inputs, self._rank, tokens, columns
        return dense.LoraSizes(*map(tl.constexpr, sizes))
