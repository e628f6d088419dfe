"""Model folders in which transformers' rules decide which weights and which rope count.

tests/data/make_folders.py stores transformers' logprobs for each.
"""

import json

from safetensors.numpy import save_file

from .tiny_models import tiny_tensors, write_tiny_model

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TIED = {"tie_word_embeddings": True}


def save(folder, tensors=None, name="qwen3", **config):
    path = write_tiny_model(name, folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors is not None:
        save_file(tensors, folder / SINGLE, {"format": "pt"})
    return folder


def without(tensors, name):
    return {key: values for key, values in tensors.items() if key != name}


def save_shards(folder, tensors, unlisted=()):
    files = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: tensors[n] for n in files if files[n] == file}, folder / file)
    listed = {name: file for name, file in files.items() if name not in unlisted}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": listed}))
    return folder


def single_over_shards(folder):
    return save_shards(save(folder), tiny_tensors("qwen3", 1))


def single_over_an_index(folder):
    for shard in single_over_shards(folder).glob("part-*"):
        shard.unlink()
    return folder


def head_outside_the_index(folder):
    (save(folder, **TIED) / SINGLE).unlink()
    return save_shards(folder, tiny_tensors("qwen3"), unlisted=[HEAD])


def named_by_the_config(folder):
    save(folder, transformers_weights="ema.safetensors")
    save_file(tiny_tensors("qwen3", 1), folder / "ema.safetensors")
    return folder


def base_model(folder):
    tensors = without(tiny_tensors("qwen3"), HEAD)
    return save(folder, {n.removeprefix("model."): v for n, v in tensors.items()}, **TIED)


YARN = {"rope_type": "yarn", "original_max_position_embeddings": 64}
CASES = {
    "tied, with a head of its own": lambda f: save(f, **TIED),
    "tied, with only the head": lambda f: save(
        f, without(tiny_tensors("qwen3"), EMBEDDING), **TIED
    ),
    "tied, with only the embedding": lambda f: save(
        f, without(tiny_tensors("qwen3"), HEAD), **TIED
    ),
    "a single file over older shards": single_over_shards,
    "a single file over an older index": single_over_an_index,
    "a head that the index leaves out": head_outside_the_index,
    "a file that the config names": named_by_the_config,
    "a base model with no prefix": base_model,
    "yarn with no factor": lambda f: save(f, rope_scaling=YARN | {"factor": None}),
    "an original context outside the rope": lambda f: save(
        f, rope_scaling=YARN | {"factor": 4.0}, original_max_position_embeddings=256
    ),
    "a theta outside rope_scaling and rope_parameters": lambda f: save(
        f,
        rope_theta=500.0,
        rope_scaling=YARN | {"factor": 8.0},
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
    "yarn with a null truncate": lambda f: save(
        f, rope_scaling=YARN | {"factor": 8.0, "truncate": None}
    ),
    "a null head_dim": lambda f: save(f, name="ernie4_5", head_dim=None),
    "a window of null": lambda f: save(
        f, name="qwen3_moe", use_sliding_window=True, sliding_window=None
    ),
    "a window that no layer reaches": lambda f: save(
        f, use_sliding_window=True, sliding_window=4, max_window_layers=2
    ),
}
