"""A family's tiny model with six words, which it repeats, so that drafts both hit and miss."""

import numpy as np

from tests.family_models import family_tensors, write_family_model


def write_repetitive_family(name, folder):
    tensors = family_tensors(name)
    heads = [
        key for end in ("lm_head.weight", "embed_tokens.weight") for key in tensors if end in key
    ]
    head = tensors[heads[0]]
    words = head[3:6] * 8
    head *= 0.01
    head[3:9] = np.concatenate([words, -words])
    for key in tensors:  # so that it goes mostly by the last word
        tensors[key] *= 0.15 if "o_proj" in key or "out_proj" in key else 1
    return write_family_model(name, folder, tensors=tensors)
