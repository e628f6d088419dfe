"""The ways that checkpoints of sparse models name their tensors, brought to the one that we use."""

import re
from pathlib import Path

import numpy as np

from sluice.shared.errors import SluiceError

Tensors = dict[str, np.ndarray]

STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_scale|_scale_inv|_activation_scale)")
ERNIE_BIAS = re.compile(r"(.*\.mlp)(?:\.gate)?\.moe_statics\.(e_score_correction_bias)")
DRAFT_LAYER = ".eh_proj.weight"  # only a layer for multi-token prediction has this


def respelled(tensors: Tensors, folder: Path) -> Tensors:
    """With experts one by one, as views, and without the weights for multi-token prediction."""
    drafts = [name.removesuffix(DRAFT_LAYER) + "." for name in tensors if DRAFT_LAYER in name]
    unused, result = ("model.mtp_", *drafts), {}
    for name, values in tensors.items():
        if name.startswith(unused):
            continue
        if stack := STACKED.fullmatch(name):
            own = _unstacked(tensors, stack, folder)
        elif bias := ERNIE_BIAS.fullmatch(name):
            own = {f"{bias[1]}.gate.{bias[2]}": values.reshape(-1)}
        else:
            own = {name: values}
        if twice := [key for key in own if key in result]:
            raise SluiceError(f"The checkpoint in {folder} has {twice[0]} under two names.")
        result.update(own)
    return result


def _unstacked(tensors: Tensors, match: re.Match[str], folder: Path) -> Tensors:
    """A stack is [experts, lines, inputs], and in gate_up each expert's gate comes first."""
    (module, kind, suffix), stack = match.groups(), tensors[match[0]]
    if suffix == "_activation_scale":  # inputs get a scale as they are used
        return {}
    parts, weights = kind.split("_"), tensors.get(f"{module}.{kind}_proj", stack)
    if suffix and stack.size == 1:  # one scale for all
        stack = np.broadcast_to(stack.reshape(1), weights.shape[:1] or (1,))
    if suffix and stack.ndim and stack.size == len(stack):  # one for each expert
        stack = stack.reshape(-1, 1).repeat(len(parts), axis=1)
    if weights.ndim != 3 or stack.ndim < 2 or stack.shape[1] % len(parts):
        raise SluiceError(
            f"{match[0]} in {folder} has the shape {tensors[match[0]].shape}, "
            "which is no stack of experts."
        )
    size = stack.shape[1] // len(parts)
    return {
        f"{module}.{expert}.{part}_proj.weight{suffix}": values[n * size : (n + 1) * size]
        for expert, values in enumerate(stack)
        for n, part in enumerate(parts)
    }
