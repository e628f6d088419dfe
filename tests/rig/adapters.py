"""Adapters for the rig's tiny models. The reference takes (seed, adapter's seed) for a seed."""

import numpy as np

from tests.adapter_folders import save_adapter

RANKS = (2, 8, 5)


def factors_of(tensors, seed):
    dice, rank = np.random.RandomState(seed), RANKS[seed % len(RANKS)]
    return {
        name: [dice.normal(0, 0.15, s).astype("f4") for s in ((rank, inputs), (outputs, rank))]
        for name in sorted(tensors)
        if name.endswith("_proj.weight")
        for outputs, inputs in [tensors[name].shape]
    }


def merged(tensors, seed):
    return tensors | {k: tensors[k] + b @ a for k, (a, b) in factors_of(tensors, seed).items()}


def write_adapter(folder, tensors, seed):
    stored = {
        name.replace(".weight", f".lora_{side}.weight"): values
        for name, factors in factors_of(tensors, seed).items()
        for side, values in zip("AB", factors, strict=True)
    }
    rank = RANKS[seed % len(RANKS)]
    return save_adapter(folder, {"r": rank, "lora_alpha": rank}, stored)
