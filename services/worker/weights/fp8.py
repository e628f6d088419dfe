"""Weights in FP8: reading published checkpoints, and quantising others as they load."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sluice.kernels import fp8
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.weights.finite import cast_finite
from sluice.services.worker.weights.parameters import KV_SCALES, Parameters, weight_of
from sluice.shared.errors import SluiceError
from sluice.shared.model.weight_formats import BLOCK, SCALE


def with_uniform_scales(
    tensors: dict[str, np.ndarray], params: Parameters, folder: Path
) -> dict[str, np.ndarray]:
    """Give each weight that is served in FP8 its scales, under one name and in the served shape.

    They are ones for a weight that is still to be quantised.
    """
    tensors = dict(tensors)
    for name, param in params.named.items():
        stored_in_fp8 = name in tensors and tensors[name].dtype == NUMPY_TYPES[FP8]
        if param.dtype == FP8 and not stored_in_fp8:
            if name in tensors and name + SCALE in tensors:
                raise SluiceError(
                    f"The checkpoint in {folder} has a scale for {name}, which is not in FP8."
                )
            tensors[name + SCALE] = np.ones(params.named[name + SCALE].shape, np.float32)
        elif param.dtype == FP8 and (scales := tensors.get(name + SCALE)) is not None:
            tensors[name + SCALE] = served_scales(name, scales, params, folder)
        elif stored_in_fp8 and param.dtype != FP8 and name not in params.widened:
            raise SluiceError(
                f"The checkpoint in {folder} has {name} in FP8, which is served as {param.dtype}. "
                "FP8 is for the layers' own weights, with --quantization fp8 or a "
                "quantization_config from the start."
            )
    return tensors


def served_scales(
    name: str, scales: np.ndarray, params: Parameters, where: Path | str
) -> np.ndarray:
    """Return the scales of the FP8 weight `name` in their served shape."""
    shape = params.named[name + SCALE].shape
    if scales.size == 1 or scales.shape == shape[:1]:
        scales = np.broadcast_to(scales.reshape(-1, 1), shape)
    if scales.shape != shape:
        kind = "row" if shape[0] == params.named[name].shape[0] else f"block of {BLOCK}"
        raise SluiceError(
            f"{name}{SCALE} in {where} has the shape {scales.shape}. The model is served "
            f"with a scale for each {kind}, so it needs {shape} or a single scale."
        )
    return np.array(scales, np.float32, order="C")


def with_kv_scales(
    tensors: dict[str, np.ndarray], params: Parameters, folder: Path
) -> dict[str, np.ndarray]:
    """Give each layer whose KV is in FP8 its two scales, 1 by default. Wider KV needs none."""
    result = {name: values for name, values in tensors.items() if not name.endswith(KV_SCALES)}
    for name in (name for name in params.named if name.endswith(KV_SCALES)):
        result[name] = kv_scale(name, tensors.get(name, np.ones(1)), folder)
    return result


def kv_scale(name: str, values: np.ndarray, where: Path | str) -> np.ndarray:
    scale = np.array(values, np.float32).reshape(-1)
    if scale.size != 1 or not 0 < scale[0] < np.inf:
        found = scale[0] if scale.size == 1 else f"{scale.size} numbers"
        raise SluiceError(
            f"{name} in {where} is {found}. KV in FP8 takes one positive, finite scale for a "
            "layer's keys and one for its values. Without --kv-cache-dtype it needs none."
        )
    return scale


def take_widening_scales(
    tensors: dict[str, np.ndarray], params: Parameters, folder: Path
) -> dict[str, np.ndarray]:
    """Remove and return the scales of weights that are stored in FP8 but never served in it."""
    taken = {}
    for name in sorted(params.widened & tensors.keys()):
        if tensors[name].dtype != NUMPY_TYPES[FP8]:
            continue
        if name + SCALE not in tensors:
            raise SluiceError(f"The checkpoint in {folder} lacks {name}{SCALE}.")
        taken[name] = widening_scales(name, tensors.pop(name + SCALE), params, folder)
    return taken


def widening_scales(
    name: str, values: np.ndarray, params: Parameters, where: Path | str
) -> np.ndarray:
    """Return the scales of the weight `name` in a shape that `widened` takes."""
    scales, shape = np.array(values, np.float32), params.named[name].shape
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    blocks = tuple(-(-side // BLOCK) for side in shape)
    if scales.shape not in ((1, 1), (shape[0], 1), blocks):
        raise SluiceError(
            f"{name}{SCALE} in {where} has the shape {scales.shape}; "
            f"config.json implies one scale, one a row, or {blocks}."
        )
    return scales


def widened(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Dequantise an FP8 weight. Where scales are by block, the last blocks may be cut short."""
    for axis, side in enumerate(values.shape):
        if scales.shape[axis] not in (1, side):
            scales = scales.take(np.arange(side) // BLOCK, axis)
    return fp8.widen(values) * scales


def served_tensors(
    params: Parameters, reader: Callable[[str], np.ndarray], name: str
) -> dict[str, np.ndarray]:
    """Return a weight in its served type, with its scales if that is FP8, checked to be finite."""
    values, dtype = reader(name), params.named[name].dtype
    if dtype != FP8:
        return {name: cast_finite(name, values, dtype)}
    if values.dtype == NUMPY_TYPES[FP8]:
        scales = cast_finite(name + SCALE, reader(name + SCALE), "float32")
        return {name: cast_finite(name, values, FP8), name + SCALE: scales}
    values = cast_finite(name, values, params.dtype)
    scales = fp8.choose_scales(values, params.named[name + SCALE].shape)
    scales = cast_finite(name + SCALE, scales, "float32")
    return {name: fp8.quantize(values, scales), name + SCALE: scales}


def as_served(params: Parameters, reader: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    """Return one weight or one scale tensor, as `served_tensors` makes it."""
    return served_tensors(params, reader, weight_of(name))[name]
