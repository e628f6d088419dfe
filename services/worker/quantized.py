"""Weights in FP8: reading published checkpoints, and quantising others as they load."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sluice.kernels import fp8
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.parameters import SCALE, Parameters
from sluice.shared.errors import SluiceError

# Calibrated scales that are not needed: inputs get a scale as they are used, and KV gets none.
UNUSED = (".input_scale", ".input_scale_ub", ".kv_scale", ".k_scale", ".v_scale", ".q_scale")


def with_uniform_scales(
    tensors: dict[str, np.ndarray], params: Parameters, folder: Path
) -> dict[str, np.ndarray]:
    """Give each weight that is served in FP8 its scales, under one name and in the served shape.

    They are ones for a weight that is still to be quantised.
    """
    tensors = {
        name.removesuffix("_inv") if name.endswith(f"{SCALE}_inv") else name: values
        for name, values in tensors.items()
        if not name.endswith(UNUSED)
    }
    for name, slot in params.slots.items():
        stored_in_fp8 = name in tensors and tensors[name].dtype == NUMPY_TYPES[FP8]
        if slot.dtype == FP8 and not stored_in_fp8:
            tensors[name + SCALE] = np.ones(params.slots[name + SCALE].shape, np.float32)
        elif slot.dtype == FP8 and (scales := tensors.get(name + SCALE)) is not None:
            shape = params.slots[name + SCALE].shape
            if scales.size == 1 or scales.shape == shape[:1]:
                scales = np.broadcast_to(scales.reshape(-1, 1), shape)
            tensors[name + SCALE] = np.array(scales, np.float32, order="C")
        elif stored_in_fp8 and slot.dtype != FP8:
            raise SluiceError(
                f"The checkpoint in {folder} has {name} in FP8, which is served as {slot.dtype}. "
                "FP8 is for the layers' own weights, with --quantization fp8 or a "
                "quantization_config from the start."
            )
    return tensors


def as_served(params: Parameters, source: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    """A tensor in its slot's type."""
    weight_name = name.removesuffix(SCALE)
    if params.slots[weight_name].dtype == FP8:
        weight = source(weight_name)
        if weight.dtype != NUMPY_TYPES[FP8]:
            weight = np.ascontiguousarray(weight, NUMPY_TYPES[params.dtype])
            scales = fp8.choose_scales(weight, params.slots[weight_name + SCALE].shape)
            return fp8.quantize(weight, scales) if name == weight_name else scales
        if name == weight_name:
            return np.ascontiguousarray(weight)
    return np.ascontiguousarray(source(name), NUMPY_TYPES[params.slots[name].dtype])
