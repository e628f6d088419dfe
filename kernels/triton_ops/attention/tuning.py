"""Attention's tile sizes, measured on an H200."""

from dataclasses import dataclass, replace

import triton

from sluice.kernels.mixers.attention import Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device

SEGMENT = 256  # tokens


@dataclass(frozen=True)
class Tile:
    """The tile sizes and launch options of an attention kernel."""

    queries: int  # (token, head) pairs
    keys: int
    warps: int
    stages: int
    hopper: bool = False  # for the kernel in Gluon


@dataclass(frozen=True)
class AttentionTuning:
    """The tiles of the three attention kernels, and the limits on dividing their work."""

    prefill: Tile
    decode: Tile
    cascade: Tile
    decode_programs: int  # contexts are split until there are about this many programs...
    cascade_programs: int
    shortest_part: int = 32  # ...but not into parts of fewer tokens than this...
    most_parts: int = 48  # ...nor into more than this for a row, as one program merges them
    least_saving: int = 2048  # rows are grouped on a prefix if that spares reading this many tokens
    surplus: float = 1.5  # times the programs, if rows alone are fewer: short parts end early
    segment: int = 0  # its tokens, under --deterministic
    lone_decode: Tile | None = None  # in place of `decode`, for a step of few rows
    crowded_decode: Tile | None = None  # and for more rows than `decode_programs` take at once


def tune_attention(device: Device, heads: Heads, dtype: DType) -> AttentionTuning:
    prefill, decode, cascade = Tile(128, 128, 8, 5), Tile(16, 32, 1, 5), Tile(64, 32, 4, 5)
    if device.capability[0] != 9:  # other cards may have as little as 99 KiB of shared memory
        prefill = Tile(128, 64, 8, 2)
    elif NUMPY_TYPES[dtype].itemsize == 2 and heads.width in (64, 128) and heads.group <= 128:
        prefill = Tile(128, 128, 4, 1, hopper=True)
    elif dtype == FP8:
        prefill = Tile(128, 64, 8, 3)
    itemsize = max(NUMPY_TYPES[dtype].itemsize, 2)  # FP8 is widened
    shrink = triton.cdiv(triton.next_power_of_2(heads.width) * itemsize, 256)

    def fit(tile: Tile) -> Tile:
        queries = max(tile.queries // shrink, 16, triton.next_power_of_2(heads.group))
        return replace(tile, queries=queries, keys=max(tile.keys // shrink, 16))

    programs = 6 * device.processors, 2 * device.processors
    crowded = fit(replace(decode, stages=3))  # so that more of them fit on a processor
    return AttentionTuning(
        fit(prefill), fit(decode), fit(cascade), *programs, crowded_decode=crowded
    )


def tune_deterministic_attention(device: Device, heads: Heads, dtype: DType) -> AttentionTuning:
    """Choose attention's tiles, with one size of key tile, as that sets the weights' rounding."""
    usual, is_hopper = tune_attention(device, heads, dtype), device.capability[0] == 9
    keys = min(2 * usual.decode.keys, 64)
    decode = Tile(max(triton.next_power_of_2(heads.group), 4), keys, 2, 3)
    return replace(
        usual,
        segment=SEGMENT,
        prefill=replace(usual.prefill, keys=keys),
        decode=decode,
        lone_decode=replace(decode, stages=5),  # with room to spare, it can fetch further ahead
        crowded_decode=None,
        cascade=replace(usual.cascade, keys=keys, stages=5 if is_hopper else 3),
        decode_programs=3 * device.processors,
        cascade_programs=device.processors,
    )
