"""How each kind of 4-bit checkpoint stores a weight [rows, inputs], in several tensors: its pieces.

    packing    codes                    scales               zero points              g_idx
    awq        [inputs, rows / 8]       [groups, rows]       [groups, rows / 8]
    gptq       [inputs / 8, rows]       [groups, rows]       [groups, rows / 8]       [inputs]
    ct_int4    [rows, inputs / 8]       [rows, groups]       [rows / 8, groups]       [inputs]
    FP4        [rows, inputs / 2] bytes [rows, groups] E4M3 times a global scale, or E8M0

An integer holds its nibbles from the lowest on, except in AWQ. `g_idx` gives each input's group.
A reader takes a list of rows, as one stored weight may hold several served ones, or all experts.
"""

from functools import cached_property
from typing import ClassVar

import numpy as np

from sluice.kernels import fp8
from sluice.kernels.four_bit import E2M1, in_bands, nibbles, pack_codes, split_fp4_scales
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.weights.raw import RawTensor
from sluice.shared.model.quantization import Packing
from sluice.shared.model.weight_formats import FACTORS, ORDER, SCALES, FourBit

WORDS, BYTES, FLOATS = ("int32",), ("uint8",), ("float16", "bfloat16", "float32")
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where an AWQ word has each of its 8 rows
Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]  # a shape and types, by piece


class StoredWeight:
    """A weight as compressed-tensors stores INT4. Each other packing is a subclass."""

    # What follows a module's name in those of its pieces. An empty one is not in this packing.
    CODES, SCALES, ZEROS = ".weight_packed", ".weight_scale", ".weight_zero_point"
    GROUPS, GLOBAL = ".weight_g_idx", ""
    STACKED_AS = ".weight"  # the same, in the name by which a family takes it apart
    IS_FP4: ClassVar[bool] = False

    def __init__(self, pieces: dict[str, np.ndarray]) -> None:
        """Raise ValueError unless the pieces fit each other. None of their values is read."""
        self._pieces = pieces
        self.rows, self.inputs, self.groups = self._sizes()
        self.stack: tuple[int, ...] = (self.rows,)  # the axes that its rows lie along
        if not (self.rows and self.groups and self.inputs) or self.inputs % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.inputs} inputs")
        for piece, (shape, types) in self._expected().items():
            found = pieces.get(piece)
            if found is not None and (found.shape != shape or str(found.dtype) not in types):
                raise ValueError(f"{piece} is {found.dtype} {found.shape}, not {types[0]} {shape}")

    @classmethod
    def pieces_for(cls, format: FourBit) -> set[str]:
        """Name the pieces that hold a weight of this format."""
        pieces = {cls.CODES, cls.SCALES, cls.GLOBAL, cls.GROUPS * format.ordered}
        return (pieces | {cls.ZEROS * (format.kind == "asymmetric")}) - {""}

    @property
    def format(self) -> FourBit:
        group = self.inputs // self.groups
        if self.IS_FP4:
            return FourBit("fp4", group)
        has_zeros, ordered = self.ZEROS in self._pieces, self.GROUPS in self._pieces
        return FourBit("asymmetric" if has_zeros else "symmetric", group, ordered)

    @cached_property
    def order(self) -> np.ndarray:
        """The inputs, sorted by group. Raise ValueError if the groups are not of one size."""
        if self.GROUPS not in self._pieces:
            return np.arange(self.inputs, dtype=np.int32)
        order = np.argsort(groups := self._read(self.GROUPS), kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], np.arange(self.inputs) // self.format.group):
            raise ValueError(f"{self.GROUPS} does not give each group {self.format.group} inputs")
        return order

    def served(self, format: FourBit, tensor: str, rows: np.ndarray) -> np.ndarray:
        """Return one of `format.tensors` for some rows. The format must hold this weight's."""
        if tensor == ORDER:
            return self.order[None]
        if tensor not in (SCALES, FACTORS):
            codes = self._codes(rows)
            if self.GROUPS in self._pieces:
                columns = nibbles(codes).take(self.order, axis=1)
                codes = columns[:, ::2] | columns[:, 1::2] << 4
            return pack_codes(codes)
        scales = self._scales(rows)
        if self.IS_FP4:
            scales, factors = split_fp4_scales(scales)
            if tensor == FACTORS:
                return factors * self._global_scale()
        elif format.kind == "asymmetric":
            scales = np.stack([scales, self._zeros(rows)], axis=-1)
        return in_bands(scales.repeat(self.format.group // format.group, axis=1))

    def widened(self, rows: np.ndarray) -> np.ndarray:
        """Return some rows' values in fp32, for a layer that is not served in 4 bits."""
        codes, group = nibbles(self._codes(rows)), self.order.argsort() // self.format.group
        values = E2M1[codes] if self.IS_FP4 else codes - self._zeros(rows)[:, group]
        return values * (self._scales(rows) * self._global_scale())[:, group]

    def _sizes(self) -> tuple[int, int, int]:
        (rows, width), (_, groups) = self._pieces[self.CODES].shape, self._pieces[self.SCALES].shape
        return rows, width * (2 if self.IS_FP4 else 8), groups

    def _expected(self) -> Expected:
        return {
            self.CODES: ((self.rows, self.inputs // 8), WORDS),
            self.SCALES: ((self.rows, self.groups), FLOATS),
            self.ZEROS: ((-(-self.rows // 8), self.groups), WORDS),
            self.GROUPS: ((self.inputs,), ("int32", "int64")),
        }

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        """Return bytes [rows, inputs / 2], with the first of each two codes in the low half."""
        return self._read(self.CODES, rows).view(np.uint8)

    def _scales(self, rows: np.ndarray) -> np.ndarray:
        return self._read(self.SCALES, rows).astype(np.float32)

    def _zeros(self, rows: np.ndarray) -> np.ndarray:
        if self.ZEROS not in self._pieces:
            return np.full((len(rows), self.groups), 8, np.float32)
        return self._zero_nibbles().T[rows].astype(np.float32)

    def _zero_nibbles(self) -> np.ndarray:
        """Return the zero points as [groups, rows]."""
        return nibbles(self._read(self.ZEROS).T)

    def _global_scale(self) -> np.float32:
        return np.float32(1)

    def _read(self, piece: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Copy a piece or some of its rows, so that a truncated file is an error."""
        if rows is None:
            return RawTensor.of(self._pieces[piece]).to_array()
        values = RawTensor.of(self._pieces[piece][rows.min() : rows.max() + 1]).to_array()
        return values if len(values) == len(rows) and _rises(rows) else values[rows - rows.min()]


class GptqV2Weight(StoredWeight):
    """GPTQ, in the version whose zero points are stored as they are."""

    CODES, SCALES, ZEROS, GROUPS = ".qweight", ".scales", ".qzeros", ".g_idx"

    def _sizes(self) -> tuple[int, int, int]:
        (words, rows), (groups, _) = self._pieces[self.CODES].shape, self._pieces[self.SCALES].shape
        return rows, 8 * words, groups

    def _expected(self) -> Expected:
        return super()._expected() | {
            self.CODES: ((self.inputs // 8, self.rows), WORDS),
            self.SCALES: ((self.groups, self.rows), FLOATS),
            self.ZEROS: ((self.groups, -(-self.rows // 8)), WORDS),
        }

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        return _transposed(self._read(self.CODES))[rows].view(np.uint8)

    def _scales(self, rows: np.ndarray) -> np.ndarray:
        return self._read(self.SCALES).T[rows].astype(np.float32, order="C")

    def _zero_nibbles(self) -> np.ndarray:
        return nibbles(self._read(self.ZEROS))


class GptqWeight(GptqV2Weight):
    """GPTQ as it is usually published: each word of zero points is less 0x11111111."""

    def _zero_nibbles(self) -> np.ndarray:
        return nibbles(self._read(self.ZEROS) + np.int32(0x11111111))


class AwqWeight(GptqV2Weight):
    """AWQ's `gemm` packing, whose words hold 8 rows of one input."""

    GROUPS = ""

    def _sizes(self) -> tuple[int, int, int]:
        (inputs, words), (groups, _) = (self._pieces[p].shape for p in (self.CODES, self.SCALES))
        if inputs % 8:
            raise ValueError(f"{inputs} inputs fill no whole words")
        return 8 * words, inputs, groups

    def _expected(self) -> Expected:
        return super()._expected() | {self.CODES: ((self.inputs, self.rows // 8), WORDS)}

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        # Transpose each 8 by 8 nibbles, by swapping the corners of ever smaller squares.
        squares = self._read(self.CODES).view(np.uint32).reshape(self.inputs // 8, 8, -1)
        for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = np.moveaxis(squares.reshape(-1, 2, size * squares.shape[2]), 1, 0)
            difference = (upper >> 4 * size ^ lower) & mask
            lower ^= difference
            upper ^= difference << 4 * size
        places = np.take(AWQ_NIBBLES, rows % 8) * squares.shape[2] + rows // 8
        return _transposed(squares.reshape(len(squares), -1))[places].view(np.uint8)

    def _zero_nibbles(self) -> np.ndarray:
        words = super()._zero_nibbles().reshape(self.groups, -1, 8)
        return words[..., AWQ_NIBBLES].reshape(self.groups, -1)


class CompressedMxfp4Weight(StoredWeight):
    """MXFP4 as compressed-tensors stores it. A scale is a byte: its power of two, plus 127."""

    ZEROS, GROUPS, IS_FP4 = "", "", True
    GROUP, SCALE_TYPES = 32, BYTES

    def _expected(self) -> Expected:
        return {
            self.CODES: ((self.rows, self.inputs // 2), BYTES),
            self.SCALES: ((self.rows, self.inputs // self.GROUP), self.SCALE_TYPES),
        }

    def _scales(self, rows: np.ndarray) -> np.ndarray:
        """The lowest becomes 0, and the highest, which means NaN, infinity."""
        return (self._read(self.SCALES, rows).astype(np.int32) << 23).view(np.float32)


class StackedMxfp4Weight(CompressedMxfp4Weight):
    """gpt-oss's experts: blocks [experts, rows, groups, 16] and scales [experts, rows, groups]."""

    CODES, SCALES, STACKED_AS = "_blocks", "_scales", "_blocks"

    def __init__(self, pieces: dict[str, np.ndarray]) -> None:
        blocks, scales = pieces[self.CODES], pieces[self.SCALES]
        if scales.ndim != 3 or blocks.shape != (*scales.shape, self.GROUP // 2):
            raise ValueError(f"its blocks are {blocks.shape} and its scales {scales.shape}")
        rows = scales.shape[0] * scales.shape[1]
        super().__init__({name: piece.reshape(rows, -1) for name, piece in pieces.items()})
        self.stack = scales.shape[:2]


class ModelOptWeight(CompressedMxfp4Weight):
    """NVFP4 as ModelOpt stores it: scales in E4M3, times one in fp32."""

    CODES, GLOBAL = ".weight", ".weight_scale_2"
    GROUP, SCALE_TYPES = 16, (FP8,)

    def _expected(self) -> Expected:
        shape = (1,) * self._pieces[self.GLOBAL].ndim
        return super()._expected() | {self.GLOBAL: (shape, FLOATS)}

    def _scales(self, rows: np.ndarray) -> np.ndarray:
        scales = fp8.widen(self._read(self.SCALES, rows).view(NUMPY_TYPES[FP8]))
        return np.where(scales < 0, np.float32(np.nan), np.abs(scales))  # so that it is refused

    def _global_scale(self) -> np.float32:
        return np.float32(self._read(self.GLOBAL).item())


class CompressedNvfp4Weight(ModelOptWeight):
    """NVFP4 as compressed-tensors stores it, which divides by the global scale."""

    CODES, GLOBAL = ".weight_packed", ".weight_global_scale"

    def _global_scale(self) -> np.float32:
        with np.errstate(divide="ignore"):
            return 1 / super()._global_scale()


PACKINGS: dict[Packing, type[StoredWeight]] = {
    "awq": AwqWeight,
    "gptq": GptqWeight,
    "gptq_v2": GptqV2Weight,
    "ct_int4": StoredWeight,
    "ct_nvfp4": CompressedNvfp4Weight,
    "ct_mxfp4": CompressedMxfp4Weight,
    "modelopt": ModelOptWeight,
    "mxfp4": StackedMxfp4Weight,
}


def _rises(rows: np.ndarray) -> bool:
    return bool((np.diff(rows) > 0).all())


def _transposed(words: np.ndarray) -> np.ndarray:
    """Transpose a few rows at a time, so that what is read stays in the cache."""
    out = np.empty(words.shape[::-1], words.dtype)
    for first in range(0, len(words), 16):
        out[:, first : first + 16] = words[first : first + 16].T
    return out
