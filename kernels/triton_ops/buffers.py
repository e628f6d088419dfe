"""The ops' results live in buffers that never move, so that a graph can replay them."""

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType, Runtime, Tensor
from sluice.kernels.triton_ops.linear.quantize import Quantized
from sluice.kernels.triton_ops.linear.tuning import MatmulTile


class Buffers:
    """The buffers for the ops' results, by name and width."""

    def __init__(self, runtime: Runtime, most_tokens: int, dtype: DType) -> None:
        self.runtime = runtime
        self.most_tokens = most_tokens
        self.dtype = dtype
        self.made: dict[tuple[str, int], Tensor] = {}
        self._by_address: dict[int, Tensor] = {}

    def __call__(
        self, name: str, height: int, width: int, max_height: int = 0, dtype: DType | None = None
    ) -> Tensor:
        """View the start of a buffer as [height, width]. Its first use makes it at full size."""
        if (name, width) not in self.made:
            size, dtype = (max_height or self.most_tokens) * width, dtype or self.dtype
            self.runtime.device.require(
                size * NUMPY_TYPES[dtype].itemsize,
                "a step's buffers",
                "Lower --max-num-batched-tokens or --max-num-seqs.",
            )
            buffer = self.made[name, width] = self.runtime.zeros([size], dtype)
            self._by_address[buffer.data_ptr()] = buffer
        return self.runtime.view(self.made[name, width], [height, width])

    def in_fp8(self, like: Tensor, name: str = "fp8", max_height: int = 0) -> Quantized:
        height, width = like.shape
        scales = self(f"{name} scales", height, 1, max_height, "float32")
        return Quantized(self(name, height, width, max_height, FP8), scales)

    def to_whole_tiles(self, x: Tensor, tile: MatmulTile) -> Tensor:
        """Extend x within its buffer to whole tiles of tokens, as TMA is slow at padding."""
        return self.extended(x, -(-x.shape[0] // tile.tokens) * tile.tokens) if tile.programs else x

    def extended(self, x: Tensor, height: int) -> Tensor:
        """View so many rows from the start of x, as far as it lies in a buffer that has them."""
        if (buffer := self._by_address.get(x.data_ptr())) is None:
            return x
        return self.runtime.view(buffer, [min(height, buffer.shape[0] // x.shape[1]), x.shape[1]])
