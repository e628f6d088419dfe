"""Model folders as people save them: each loads and gives the right tokens, or names its fault."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_model_config
from sluice.shared.model.folder import INDEX
from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.driver import generate, logprobs_of, start_worker
from tests.services.worker.models.test_models import assert_goldens
from tests.tiny_models import LLAMA3_ROPE, PROMPTS, SHORT, tiny_tensors, write_tiny_model

NORM = "model.norm.weight"


@pytest.fixture
def load(runtime):
    return lambda folder: start_worker(
        runtime, folder, runtime.device.kind == "cuda", enforce_eager=True
    )


def write(folder, name="qwen3", tensors=None, drop=(), **config):
    write_tiny_model(name, folder)
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | config, indent=2))
    return folder


def write_shards(folder):
    """Three shards. Zeroed copies of tensors lie in files that transformers would pass over."""
    tensors = tiny_tensors("qwen3")
    zeros = {name: np.zeros_like(values) for name, values in tensors.items()}
    (write(folder, tensors=zeros) / "model.safetensors").rename(folder / "model-old.safetensors")
    files = {name: f"model-0000{n % 3 + 1}-of-00003.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: tensors[name] for name in files if files[name] == file}
        save_file(({NORM: zeros[NORM]} if file < files[NORM] else {}) | own, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def test_tied_embeddings_load_with_and_without_a_stored_head(load, tmp_path):
    tensors = tiny_tensors("qwen2")
    copy = {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}
    without = load(write(tmp_path / "without", "qwen2"))
    stored = load(write(tmp_path / "stored", "qwen2", tensors | copy))
    assert_goldens(without, "qwen2", 3)
    assert_goldens(stored, "qwen2", 3)
    assert stored.lifecycle.weights_digest == without.lifecycle.weights_digest


def test_shards_follow_the_index_past_stray_copies(load, tmp_path):
    assert_goldens(load(write_shards(tmp_path)), "qwen3", 3)


def test_the_digest_is_of_the_weights_content_however_it_is_stored(load, tmp_path):
    changed = tiny_tensors("qwen3")
    changed[NORM][-1] = np.nextafter(changed[NORM][-1], 9)
    swapped = tiny_tensors("qwen3")
    key, value = (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv")
    swapped[key], swapped[value] = swapped[value], swapped[key]
    whole, sharded, *others = (
        load(folder).lifecycle.weights_digest
        for folder in [
            write(tmp_path / "whole"),
            write_shards(tmp_path / "sharded"),
            write(tmp_path / "changed", tensors=changed),
            write(tmp_path / "swapped", tensors=swapped),
        ]
    )
    assert whole == sharded
    assert len({whole, *others}) == 3


LLAMA3 = {key: value for key, value in (LLAMA3_ROPE | SHORT).items() if key != "rope_type"}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 500, "rope_scaling": LLAMA3 | {"type": "llama3"}},
        {"rope_theta": 500, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_scaling": None, "rope_parameters": LLAMA3_ROPE | SHORT | {"rope_theta": 500}},
        {
            "rope_scaling": LLAMA3_ROPE | SHORT | {"rope_theta": 500},
            "rope_parameters": {"rope_theta": 9},
        },
    ],
    ids=["rope_scaling.type", "rope_scaling.rope_type", "rope_parameters", "both"],
)
def test_every_spelling_of_the_rope_gives_the_same_logits(load, tmp_path, config):
    folder = write(tmp_path, "llama-llama3-rope", drop=["rope_theta", "rope_scaling"], **config)
    assert_goldens(load(folder), "llama-llama3-rope", 3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_give_what_their_values_give_in_fp32(load, tmp_path, dtype):
    narrow = {name: values.astype(dtype) for name, values in tiny_tensors("qwen3").items()}
    wide = {name: values.astype(np.float32) for name, values in narrow.items()}
    stored, widened = (
        logprobs_of(
            *generate(load(write(tmp_path / name, tensors=own)), PROMPTS[:1], ChoiceParams(4))
        )
        for name, own in [("narrow", narrow), ("wide", wide)]
    )
    assert stored == pytest.approx(widened, abs=1e-5)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"type": "linear", "factor": 4}, 2048),
        ({"type": "yarn", "factor": 16} | SHORT, 1024),
        (LLAMA3_ROPE, 512),
    ],
)
def test_rope_scaling_stretches_the_context_as_in_vllm(tmp_path, rope, context):
    config = read_model_config(write(tmp_path, rope_scaling=rope))
    assert config.context_length(None) == config.context_length(context) == context
    with pytest.raises(SluiceError, match=f"context of {context} tokens"):
        config.context_length(context + 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_saved_on_windows_under_a_name_with_spaces_loads(load, tmp_path, encoding):
    folder = write_shards(tmp_path / "My Models" / "qwen 3 [final] (é)")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    assert_goldens(load(folder), "qwen3", 3)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def with_tensors(folder, **changes):
    tensors = {name: v for name, v in (tiny_tensors("qwen3") | changes).items() if v is not None}
    write(folder, tensors=tensors)


SHARD, WHOLE = "model-00002-of-00003.safetensors", "model.safetensors"
FAULTS = {
    "a missing shard": (lambda f: (write_shards(f) / SHARD).unlink(), f"{SHARD} is missing"),
    "a truncated shard": (lambda f: truncate(write_shards(f) / SHARD, -1), f"{SHARD} is truncated"),
    "shards with no index": (
        lambda f: (write_shards(f) / INDEX).unlink(),
        f"neither {WHOLE} nor {INDEX}",
    ),
    "a truncated index": (lambda f: truncate(write_shards(f) / INDEX, 40), "is not valid JSON"),
    "a truncated header": (lambda f: truncate(f / WHOLE, 50), f"{WHOLE} is truncated"),
    "an empty file": (lambda f: truncate(f / WHOLE, 0), f"{WHOLE} is truncated"),
    "a Git LFS pointer": (
        lambda f: (f / WHOLE).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:"),
        f"{WHOLE} is a Git LFS pointer.*git lfs pull",
    ),
    "pickles only": (
        lambda f: (f / WHOLE).rename(f / "pytorch_model.bin"),
        "never unpickles.*safetensors",
    ),
    "a missing tensor": (lambda f: with_tensors(f, **{NORM: None}), f"lacks {NORM}"),
    "a stray tensor": (lambda f: with_tensors(f, extra=np.ones(3, "f4")), "has extra, unknown"),
    "a misshapen tensor": (
        lambda f: with_tensors(f, **{NORM: np.ones(3, "f4")}),
        rf"{NORM}.*\(3,\).*\(72,\)",
    ),
    "integer weights": (lambda f: with_tensors(f, **{NORM: np.ones(72, "i1")}), "I8.*F16, BF16"),
    "no config": (lambda f: (f / "config.json").unlink(), "no config.json.*not a LoRA adapter"),
    "a truncated config": (lambda f: truncate(f / "config.json", 40), "is not valid JSON"),
    "a missing size": (lambda f: write(f, drop=["vocab_size"]), "vocab_size"),
    "an unknown architecture": (
        lambda f: write(f, model_type="mamba"),
        "'mamba'.*llama, qwen2, qwen3, ernie4_5",
    ),
    "another head": (
        lambda f: write(f, architectures=["Qwen3ForTokenClassification"]),
        "Qwen3ForTokenClassification.*generate text",
    ),
    "an unknown rope": (
        lambda f: write(f, rope_scaling={"type": "longrope"}),
        "'longrope'.*linear, llama3, yarn",
    ),
    "a partial rope": (
        lambda f: write(f, rope_parameters={"partial_rotary_factor": 0.5}),
        "partial rotary factor",
    ),
    "quantised weights": (lambda f: write(f, quantization_config={"bits": 4}), "quantised"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_folder_gets_one_message_that_names_the_cause(load, tmp_path, fault):
    damage, message = FAULTS[fault]
    damage(write(tmp_path))
    with pytest.raises(SluiceError, match=message) as caught:
        load(tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert "\n" not in str(caught.value)
