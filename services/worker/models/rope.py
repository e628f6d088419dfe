"""The table of rotary cosines and sines, in fp32 as transformers makes it."""

import math

import numpy as np

from sluice.shared.model.layers import Rope


def rope_table(rope: Rope, context: int) -> np.ndarray:
    """Build the table [context, width]: for each position, the cosines and then the sines."""
    return rope_rows(rope, np.arange(context)[:, None])


def rope_rows(rope: Rope, positions: np.ndarray) -> np.ndarray:
    """Build rows of the table, for positions [rows, 1], or [rows, frequencies] if each has one."""
    width, original = rope.width, rope.original_max_position_embeddings
    frequencies = rope.rope_theta ** -(np.arange(0, width, 2) / width)
    frequencies[int(rope.proportion * width // 2) :] = 0

    # Every scaling slows some share of each frequency down by the factor.
    slowed: np.ndarray | float = 0.0
    if rope.rope_type in ("linear", "proportional"):
        slowed = 1.0
    elif rope.rope_type == "llama3":
        turns = original * frequencies / (2 * math.pi)
        slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    elif rope.rope_type == "yarn":
        slowed = _yarn_ramp(rope, width, original)
    frequencies = frequencies * (1 - slowed + slowed / rope.factor)

    angles = positions.astype(np.float32) * frequencies.astype(np.float32)
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return table * _yarn_magnitude(rope) if rope.rope_type == "yarn" else table


def query_scales(rope: Rope, growth: float, context: int) -> np.ndarray:
    """Compute each position's factor on queries, which grows once per original context."""
    return 1 + growth * np.log1p(np.arange(context) // rope.original_max_position_embeddings)


def score_gain(rope: Rope) -> float:
    """Compute the factor that DeepSeek's models apply to whole scores under a scaled rope."""
    return 1 if rope.rope_type == "default" else _magnitude(rope, rope.mscale_all_dim or 0) ** 2


def _yarn_ramp(rope: Rope, width: int, original: int) -> np.ndarray:
    low, high = (
        width * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(rope.rope_theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2) - low) / max(high - low, 1e-3), 0, 1)


def _yarn_magnitude(rope: Rope) -> float:
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _magnitude(rope, rope.mscale) / _magnitude(rope, rope.mscale_all_dim)
    return _magnitude(rope, 1)


def _magnitude(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))
