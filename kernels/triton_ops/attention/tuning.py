"""Attention's tile sizes. Only `keys` and `segment` reach the bits, so no step may choose those."""

from dataclasses import dataclass, replace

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
    stages: int  # buffers in Gluon. Triton, which reads keys through a table, makes (n - 1) / 2
    programs: int = 0  # that the card runs at once, and among which the work is divided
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
    least_saving: int = 2048  # rows are grouped on a prefix if that spares reading this many tokens


def tune_attention(
    device: Device, heads: Heads, dtype: DType, cache_dtype: DType
) -> AttentionTuning:
    tuning = _portable(device, heads, dtype)
    if device.capability[0] != 9 or dtype == "float32" or heads.group > 64:
        return tuning
    width, processors, in_fp8 = heads.width, device.processors, cache_dtype == FP8
    if not in_fp8 and width in (64, 128, 256, 512):
        prefill = AttentionTile(64 if width == 512 else 128, 4, 2, processors, hopper=True)
        tuning = replace(tuning, keys=min(16384 // width, 128), prefill=prefill)
    if not in_fp8 and width == 512 and heads.group <= 16:  # a program takes a whole processor
        widest = AttentionTile(8 if heads.group <= 8 else 16, 4, 2, processors, hopper=True)
        return replace(tuning, decode=widest, lone_decode=widest)
    if width not in ((128,) if in_fp8 else (64, 128, 256)):
        return tuning
    # The buffers of a program that shares its processor with two more. FP8 needs one to widen into.
    depth = 3 if in_fp8 else 16384 // (tuning.keys * width)
    tuning = replace(tuning, cascade=AttentionTile(64, 4, 3 * depth, processors, hopper=True))
    if heads.group > 16:
        return tuning
    few = 8 if heads.group <= 8 else 16
    sharing, registers, in_flight = (3, 80, 4096) if few * width <= 1024 else (2, 128, 8192)
    decode = AttentionTile(
        few, 4, depth, sharing * processors, in_flight // (few * width), registers, hopper=True
    )
    at_once = min(12288 // (few * width), 16)
    lone = AttentionTile(few, 4, 3 * depth, processors, at_once, hopper=True)
    return replace(tuning, decode=decode, lone_decode=lone)


def _portable(device: Device, heads: Heads, dtype: DType) -> AttentionTuning:
    """Choose tiles for the kernels in Triton. A card may have only 99 KiB of shared memory."""
    width, group = (triton.next_power_of_2(size) for size in (heads.width, heads.group))
    shrink, processors = triton.cdiv(width * NUMPY_TYPES[dtype].itemsize, 256), device.processors
    roomy, few, warps = device.capability[0] == 9, max(group, 4), 8 if width > 256 else 4
    at_once = min(max(4096 // (few * width), 1), 8) if device.capability[0] else 2
    # A card has no tensor cores for fp32, and a large product without them is slow to compile.
    most = 32 if dtype == "float32" and device.capability[0] else 128
    prefill, cascade = (max(min(size // shrink, most), 16, group) for size in (128, 64))
    deep = 5 if roomy else 3
    decode = AttentionTile(few, warps, 3, 3 * processors, at_once, 168)
    if width > 256:  # a processor has registers for only one such program
        decode = AttentionTile(few, warps, deep, processors, at_once)
    return AttentionTuning(
        max(64 // shrink, 16),
        SEGMENT,
        prefill=AttentionTile(prefill, 8, 3 if roomy else 2),
        cascade=AttentionTile(cascade, warps, deep, processors),
        decode=decode,
        lone_decode=AttentionTile(few, warps, deep, processors, 2 * at_once),
    )
