"""What all vision towers share: declaring weights, and cutting a tile into patches.

Patches go token by token, and row by row within a token's square. So the patches that a tower
merges into one token are neighbours, and merging them is a reshape.

A large tile takes far longer than a step should. So a forward pass is a generator, which yields
after each piece of its work, and steps go on between the pieces.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import numpy as np

from sluice.kernels.layers import Linear
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.vision.ops import TowerOps
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.protocol.attachments import TileWork
from sluice.shared.vision.config import Extent, VisionConfig

Config = TypeVar("Config", bound=VisionConfig, covariant=True)
LayerNorm = tuple[Tensor, Tensor, float]  # the weight, the bias and the epsilon
Pieces = Generator[None, None, list[Tensor]]


@dataclass(frozen=True)
class TowerScope:
    """A module's name, under which it declares weights. They are never quantised or sharded."""

    params: Parameters
    name: str

    def __truediv__(self, part: str | int) -> Self:
        return replace(self, name=f"{self.name}.{part}")

    def tensor(self, part: str, *shape: int) -> Tensor:
        return self.params.declare({f"{self.name}.{part}": shape})

    def linear(self, *inputs: int, bias: bool = True, **outputs: int) -> Linear:
        """Declare linear layers on one input, fused. A convolution's input has several axes."""
        weights = {f"{self.name}.{part}.weight": (size, *inputs) for part, size in outputs.items()}
        biases = {f"{self.name}.{part}.bias": (size,) for part, size in outputs.items()}
        self.params.widened.update(weights)
        return Linear(self.params.declare(weights), self.params.declare(biases) if bias else None)

    def layer_norm(self, part: str, width: int, eps: float) -> LayerNorm:
        return self.tensor(f"{part}.weight", width), self.tensor(f"{part}.bias", width), eps


class Encoding:
    """A tile's way through the tower, which has so many pieces of about equal work."""

    def __init__(self, pieces: Pieces, count: int) -> None:
        self._pieces, self._count = pieces, count
        self._done = 0
        self._results: list[Tensor] = []

    def advance(self, share: float) -> None:
        """Go on until this share of the work is done."""
        while not self._results and (share >= 1 or self._done + 1 <= share * self._count):
            self._done += 1
            try:
                next(self._pieces)
            except StopIteration as end:
                self._results = end.value

    def results(self) -> list[Tensor]:
        """The tokens' embeddings [tokens, text width], and then what each fed layer gains."""
        self.advance(1)
        return self._results


class Tower(ABC, Generic[Config]):
    """A vision tower's weights and its forward pass, with the projection into the text model."""

    layers_fed = 0  # how many of the text model's first layers have a result added after them
    id_in_text: int | None = None  # the id that the text model takes for an image's, if another

    def __init__(self, config: Config, params: Parameters, text_width: int) -> None:
        self.config = config
        self.text_width = text_width
        self._declare(TowerScope(params, "model"))

    @abstractmethod
    def _declare(self, scope: TowerScope) -> None: ...

    @abstractmethod
    def _forward(self, ops: TowerOps, patches: Tensor, grid: Extent) -> Pieces:
        """Encode normalised patches [patches, 3, side, side] in fp32, of a grid of tokens."""

    def _count_pieces(self, patches: int) -> int:
        return self.config.num_hidden_layers

    def encode(self, ops: TowerOps, pixels: np.ndarray) -> Encoding:
        """Begin to encode a tile of bytes [height, width, 3]."""
        config, patch, merge = self.config, self.config.patch_size, self.config.merge
        rows, columns = (size // config.token_side for size in pixels.shape[:2])
        mean, std = np.array([config.image_mean, config.image_std]).reshape(2, 3, 1, 1)
        affine = ops.upload(np.array([config.rescale_factor / std, -mean / std], np.float32))
        x = ops.cast(ops.upload(pixels), "float32")
        x = ops.permute(x.reshape([rows, merge, patch, columns, merge, -1]), [0, 3, 1, 4, 2, 5])
        x = ops.permute(x.reshape([-1, patch, patch, 3]), [0, 3, 1, 2])
        pieces = self._forward(ops, x * affine[0] + affine[1], (rows, columns))
        return Encoding(pieces, self._count_pieces(x.shape[0]))

    def takes(self, grid: tuple[int, ...], nbytes: int) -> bool:
        """Tell if it can encode a tile of this many tokens and bytes."""
        pixels = math.prod(grid) * self.config.token_side**2
        return len(grid) == 2 and min(grid) > 0 and nbytes == 3 * pixels

    def rope_axes(self, frequencies: int) -> np.ndarray | None:
        """Tell if each frequency of the text model's rope follows time (0), rows or columns.

        None if an image's tokens have positions like any others.
        """
        return None

    @property
    def work(self) -> TileWork:
        """Estimate the arithmetic of a tile, in FLOP."""
        config, patches = self.config, self.config.merge**2
        each_column = 2 * patches * config.hidden_size * config.num_hidden_layers
        columns = 4 * config.hidden_size + 3 * config.intermediate_size
        return TileWork(each_column * columns, each_column * 2 * patches)

    def working_bytes(self, tokens: int, itemsize: int) -> int:
        """Bound the memory that encoding one tile takes."""
        config = self.config
        columns = 12 * config.hidden_size + 2 * config.intermediate_size
        return tokens * (config.merge**2 * columns * itemsize + 40 * config.token_side**2)

    def _places(self, grid: Extent) -> np.ndarray:
        """List each patch's row and column, as [2, patches]."""
        (rows, columns), merge = grid, self.config.merge
        places = np.indices((rows * merge, columns * merge), np.int32)
        by_token = places.reshape(2, rows, merge, columns, merge).transpose(0, 1, 3, 2, 4)
        return by_token.reshape(2, -1)


def axial_rope(
    ops: TowerOps, places: np.ndarray, width: int, theta: float, groups: int
) -> tuple[Tensor, Tensor]:
    """Make `rotate`'s factors, for heads whose frequencies go half by each of two coordinates.

    With one group, a head's two halves are paired. With two, each coordinate has half a head, and
    the halves of that are.
    """
    frequencies = (theta ** -(np.arange(width // 4) / (width // 4))).astype(np.float32)
    angles = np.arange(places.max() + 1, dtype=np.float32)[:, None] * frequencies
    indices, shape = ops.upload(places.T.ravel()), [places.shape[1], 1, groups, 1, -1]
    cos, sin = (ops.take(ops.upload(f(angles)), indices).reshape(shape) for f in (np.cos, np.sin))
    return cos, sin * ops.upload(np.array([[-1], [1]], np.float32))
