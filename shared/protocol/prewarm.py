"""The prewarm payload: a hint that lets a stage set up for a request before its first chunk."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the FP8 types)
import msgspec
import numpy as np
from msgspec import Struct

from sluice.shared.protocol.stages import Params

MAX_PAYLOAD_BYTES = 16 * 2**20

Scalar = bool | int | float | str | bytes | None
Payload = Mapping[str, Scalar | np.ndarray | np.generic]


class NewRequest(Struct, frozen=True):
    """What a payload function is given."""

    params: Params
    prompt: tuple[int, ...]  # empty if no language model comes first


class _Array(Struct, array_like=True):
    """A NumPy array, as it is packed."""

    dtype: str
    shape: list[int]
    data: bytes


def voice_payload(request: NewRequest) -> Payload:
    return {"voice": request.params["voice"]}


def pack(payload: Payload) -> bytes:
    """Encode a payload, which must be a flat map of names to arrays of numbers, or to scalars."""
    if not all(isinstance(name, str) for name in payload):
        raise TypeError("A payload's names must be strings.")
    data = msgspec.msgpack.encode({name: _packed(name, value) for name, value in payload.items()})
    if len(data) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"The payload has {len(data)} bytes; the most is {MAX_PAYLOAD_BYTES}.")
    return data


def unpack(data: bytes) -> Payload:
    """Decode a payload. A NumPy scalar comes back as Python's."""
    fields = msgspec.msgpack.decode(data, type=dict[str, Any])
    return {name: _unpacked(value) for name, value in fields.items()}


def _packed(name: str, value: object) -> Scalar | _Array:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Scalar):
        return value
    if isinstance(value, np.ndarray) and np.can_cast(value.dtype, np.complex128):
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        return _Array(value.dtype.name, list(value.shape), native.tobytes())
    raise TypeError(f"The payload's {name} is neither a scalar nor an array of numbers.")


def _unpacked(value: Any) -> Scalar | np.ndarray:
    if not isinstance(value, list):
        return value
    array = msgspec.convert(value, _Array)
    return np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
