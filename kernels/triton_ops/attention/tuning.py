"""Attention's tile sizes. Only `keys` and `segment` reach the bits, so no step may choose those."""

from dataclasses import dataclass

import triton

from sluice.kernels.mixers.attention import Heads
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES, DType
from sluice.kernels.runtime.device import Device

SEGMENT = 512  # tokens


@dataclass(frozen=True)
class AttentionTile:
    """The queries that a program takes, and its kernel's launch options."""

    queries: int  # (token, head) pairs
    warps: int
    stages: int  # keys come through a table, so n stages make (n - 1) / 2 buffers
    programs: int = 0  # the work is divided among about so many
    prefetch: int = 0  # tokens that a program fetches before its queries are there
    at_once: int = 1  # partials whose loads are in flight together
    registers: int = 0  # the most for a thread, if more would keep programs off a processor
    hopper: bool = False  # for the kernel in Gluon


@dataclass(frozen=True)
class AttentionTuning:
    """The arithmetic's sizes, and the tiles of the attention kernels."""

    keys: int  # in a tile
    segment: int
    prefill: AttentionTile
    cascade: AttentionTile
    decode: AttentionTile
    lone_decode: AttentionTile  # for a step that leaves processors idle, so latency is what counts
    alternate: bool = False  # whether the groups of warps in `hopper_attention` take turns
    holds_queries: bool = False  # whether they keep their queries in registers
    widest_stash: int = 128  # the widest heads whose folded results fit in its shared memory
    least_saving: int = 2048  # rows are grouped on a prefix if that spares reading this many tokens


def tune_attention(
    device: Device, heads: Heads, dtype: DType, cache_dtype: DType
) -> AttentionTuning:
    width, group = (triton.next_power_of_2(size) for size in (heads.width, heads.group))
    itemsize, processors = NUMPY_TYPES[dtype].itemsize, device.processors
    # Other cards may have as little as 99 KiB of shared memory, and FP8 is widened in registers.
    roomy = device.capability[0] == 9 and itemsize == 2 and cache_dtype != FP8
    shrink = triton.cdiv(width * itemsize, 256)
    keys = max((128 if roomy else 64) // shrink, 16)
    deep = 7 if roomy else 3

    def queries(most: int) -> int:
        return max(most // shrink, 16, group)

    prefill = AttentionTile(queries(128), 8, 3 if device.capability[0] == 9 else 2)
    if roomy and heads.width in (64, 128, 256, 512) and group <= 64:
        prefill = AttentionTile(64 if width == 512 else 128, 4, 1, processors, hopper=True)
    few = max(group, 4)
    at_once = min(max(4096 // (few * width), 1), 8) if device.capability[0] else 2
    warps = 8 if width > 256 else 4
    return AttentionTuning(
        keys,
        SEGMENT,
        prefill,
        cascade=AttentionTile(queries(64), warps, min(deep, 5), processors, 2 * keys),
        decode=AttentionTile(few, warps, 3, 3 * processors, 0, at_once, 168),
        lone_decode=AttentionTile(few, warps, deep, processors, SEGMENT, 2 * at_once),
    )
