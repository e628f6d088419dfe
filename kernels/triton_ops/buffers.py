"""The ops' results live in buffers that never move, so that a graph can replay them."""

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType, Runtime, Tensor
from sluice.kernels.triton_ops.linear.quantize import Quantized
from sluice.kernels.triton_ops.tuning import MatmulTile


class Buffers:
    def __init__(self, runtime: Runtime, most_tokens: int, dtype: DType) -> None:
        self.runtime = runtime
        self.most_tokens = most_tokens
        self.dtype = dtype
        self.made: dict[tuple[str, int], Tensor] = {}
        self._by_address: dict[int, Tensor] = {}

    def __call__(
        self, name: str, lines: int, width: int, most_lines: int = 0, dtype: DType | None = None
    ) -> Tensor:
        """The first lines of a buffer, which is made at its full size on first use."""
        if (name, width) not in self.made:
            size, dtype = (most_lines or self.most_tokens) * width, dtype or self.dtype
            self.runtime.device.require(
                size * NUMPY_TYPES[dtype].itemsize,
                "a step's buffers",
                "Lower --max-num-batched-tokens or --max-num-seqs.",
            )
            buffer = self.made[name, width] = self.runtime.zeros([size], dtype)
            self._by_address[buffer.data_ptr()] = buffer
        return self.runtime.view(self.made[name, width], [lines, width])

    def in_fp8(self, like: Tensor, name: str = "fp8", most_lines: int = 0) -> Quantized:
        lines, width = like.shape
        scales = self(f"{name} scales", lines, 1, most_lines, "float32")
        return Quantized(self(name, lines, width, most_lines, FP8), scales)

    def to_whole_tiles(self, x: Tensor, tile: MatmulTile) -> Tensor:
        """With more lines of its buffer, as the copy engine is slow at padding a tile itself."""
        if tile.programs and (buffer := self._by_address.get(x.data_ptr())) is not None:
            tokens, width = x.shape
            lines = min(-(-tokens // tile.tokens) * tile.tokens, buffer.shape[0] // width)
            return self.runtime.view(buffer, [lines, width])
        return x
