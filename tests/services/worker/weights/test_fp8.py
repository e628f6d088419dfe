"""Whole models in FP8: published formats, quantising on load, updates, sleeps and cache keys."""

import json

import numpy as np
import pytest
import safetensors

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.weights.checkpoint import STORED_TYPES
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Weights
from sluice.shared.protocol.messages import ChoiceParams, Reset, StageWeights
from tests.services.worker.driver import generate, logprobs_of, start_worker, tokens_of
from tests.tiny_models import COMMON, PROMPTS, tensor_shapes, write_tiny_model

CONFIG = COMMON | {
    "model_type": "qwen3",
    "head_dim": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
}


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


# Each format's config, the rows and columns that share a scale, and the scale's name and type.
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FORMATS = {
    "by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, (0, 0), "", "float32"),
    "by block": (BLOCKS, (128, 128), "_inv", "float32"),
    "by row": (compressed("channel"), (1, 0), "", "bfloat16"),
    "compressed blocks": (
        compressed("block", block_structure=[128, 128]),
        (128, 128),
        "",
        "bfloat16",
    ),
}


def random_tensors(seed=0):
    """Each square of a weight has a size of its own, so that a misplaced scale shows."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in tensor_shapes(CONFIG).items():
        values = rng.normal(1, 0.1, shape) if "norm" in name else rng.normal(0, 0.06, shape)
        if "_proj" in name:
            values *= np.kron(rng.uniform(0.3, 2, np.array(shape) // 128), np.ones((128, 128)))
        tensors[name] = values.astype(NUMPY_TYPES["bfloat16"])
    return tensors


def write(folder, tensors, quantization=None):
    write_tiny_model("qwen3", folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))
    codes, header, end = {v: k for k, v in STORED_TYPES.items()}, {}, 0
    for name, values in tensors.items():
        span, end = [end, end + values.nbytes], end + values.nbytes
        header[name] = {
            "dtype": codes[str(values.dtype)],
            "shape": values.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    data = b"".join(
        [len(text).to_bytes(8, "little"), text, *(v.tobytes() for v in tensors.values())]
    )
    assert len(safetensors.deserialize(data)) == len(tensors)
    (folder / "model.safetensors").write_bytes(data)
    return folder


def publish(tensors, form, spared="nothing"):
    """The checkpoint, and the weights that it stands for."""
    _, (rows, columns), suffix, scale_type = FORMATS[form]
    stored, meant = dict(tensors), dict(tensors)
    for name in (name for name in tensors if "_proj" in name and spared not in name):
        weight = tensors[name].astype(np.float32)
        square = rows or weight.shape[0], columns or weight.shape[1]
        tiles = weight.reshape(-1, square[0], weight.shape[1] // square[1], square[1])
        scales = (np.abs(tiles).max(axis=(1, 3)) / 440).astype(NUMPY_TYPES[scale_type])
        spread = np.kron(scales.astype(np.float32), np.ones(square, np.float32))
        stored[name] = (weight / spread).astype(NUMPY_TYPES[FP8])
        stored[f"{name}_scale{suffix}"] = scales if rows else scales.reshape(())
        meant[name] = stored[name].astype(np.float32) * spread
        if form == "by tensor":
            stored[name.replace("weight", "input_scale")] = np.ones((), np.float32)
    return stored, meant


def scores(worker):
    [deltas] = generate(worker, PROMPTS[2:], ChoiceParams(1, prompt_logprobs=0))
    return np.array(deltas[0].prompt_scores.logprobs)


def outputs(worker):
    results = generate(worker, PROMPTS, ChoiceParams(4))
    return [(tokens_of(deltas), logprobs_of(deltas)) for deltas in results]


@pytest.mark.parametrize("form", FORMATS)
def test_a_published_checkpoint_is_served_as_it_is(start, tmp_path, form):
    stored, meant = publish(random_tensors(), form)
    worker = start(write(tmp_path / "fp8", stored, FORMATS[form][0]))
    params, name = worker.lifecycle._model.params, "model.layers.1.self_attn.k_proj.weight"
    assert params.download(name).tobytes() == stored[name].tobytes()
    error = np.abs(scores(worker) - scores(start(write(tmp_path / "wide", meant))))
    assert 0 < error.mean() < 0.05  # the inputs are rounded too


@pytest.mark.parametrize(
    "entry", [r"re:.*\.1\.mlp\..*", "layers.1.mlp", "model.layers.1.mlp*", "*.1.mlp.*_proj"]
)
def test_a_layer_that_the_checkpoint_spares_stays_as_it_is(start, tmp_path, entry):
    stored, _ = publish(random_tensors(), "by row", spared="layers.1.mlp")
    config = FORMATS["by row"][0] | {"ignore": [entry, "model.layers.*.mlp.gate"]}
    slots = start(write(tmp_path / "fp8", stored, config)).lifecycle._model.params.named
    assert [slots[f"model.layers.{n}.mlp.up_proj.weight"].dtype for n in (0, 1)] == [FP8, "float32"]


@pytest.mark.parametrize("flags", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_a_flag_rounds_a_little_and_enters_the_cache_key(start, tmp_path, flags):
    folder = write(tmp_path / "model", random_tensors())
    workers = start(folder), start(folder, **flags)
    assert 0 < np.abs(scores(workers[0]) - scores(workers[1])).mean() < 0.08
    readies = [worker.handle(Reset("keys")) for worker in workers]
    assert len({(ready.weights_digest, ready.cache_layout) for ready in readies}) == 2
    if "kv_cache_dtype" in flags:
        assert readies[0].pool.block_bytes == 4 * readies[1].pool.block_bytes


def test_both_op_sets_round_alike(cpu_runtime, triton_runtime, tmp_path):
    """They sum in other orders, so a near tie may round apart, and all later tokens then differ."""
    flags, shares = {"quantization": "fp8", "kv_cache_dtype": "fp8"}, []
    for seed in range(3):
        folder = write(tmp_path / str(seed), random_tensors(seed))
        exact = scores(start_worker(cpu_runtime, folder, False))
        paddle, triton = (
            scores(start_worker(cpu_runtime, folder, on, **flags)) for on in (False, True)
        )
        shares.append(np.abs(paddle - triton).mean() / np.abs(paddle - exact).mean())
    assert np.median(shares) < 1 / 4


def check_update_and_sleeps(worker, new, start):
    before, expected = outputs(worker), outputs(start(new))
    prepared = worker.handle(StageWeights("update", str(new))).result(60).prepared
    assert prepared.error is None
    worker.handle(Reset("updated", Weights(digest=prepared.digest, version="2", source=str(new))))
    assert outputs(worker) == expected != before
    for level in (1, 2):
        worker.handle(Reset("asleep", None, MEMORY_TAGS, level))
        assert outputs(worker) == expected


@pytest.mark.parametrize("update_is_fp8", [False, True])
@pytest.mark.parametrize("form", ["by row", "by block"])
def test_an_update_and_sleeps_give_what_a_fresh_start_does(start, tmp_path, form, update_is_fp8):
    config, tensors = FORMATS[form][0], random_tensors(1)
    worker = start(write(tmp_path / "old", publish(random_tensors(), form)[0], config))
    new = write(tmp_path / "new", publish(tensors, form)[0] if update_is_fp8 else tensors, config)
    check_update_and_sleeps(worker, new, start)


def test_weights_quantised_on_load_survive_a_deep_sleep(start, tmp_path):
    worker = start(write(tmp_path / "model", random_tensors()), quantization="fp8")
    before = outputs(worker)
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
    assert outputs(worker) == before


def test_an_update_that_does_not_fit_is_refused_by_its_cause(start, tmp_path):
    stored, _ = publish(random_tensors(), "by block")
    plain, blocks = (
        write(tmp_path / "plain", random_tensors()),
        write(tmp_path / "b", stored, BLOCKS),
    )
    rows = write(tmp_path / "l", publish(random_tensors(), "by row")[0], FORMATS["by row"][0])
    stored["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    for worker, update, cause in [
        (start(plain), blocks, "in FP8, which is served as float32"),
        (start(plain, quantization="fp8"), blocks, "served with a scale for each row"),
        (start(blocks), rows, "served with a scale for each block of 128"),
        (start(blocks), write(tmp_path / "nan", stored, BLOCKS), "up_proj.weight holds NaN"),
    ]:
        assert cause in worker.handle(StageWeights("update", str(update))).result(60).prepared.error


@pytest.mark.parametrize("flags", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_a_card_without_fp8_is_refused(start, runtime, tiny_model, monkeypatch, flags):
    monkeypatch.setattr(runtime.device, "kind", "cuda")
    monkeypatch.setattr(runtime.device, "capability", (8, 0))
    with pytest.raises(SluiceError, match=r"has no FP8.*8\.9"):
        start(tiny_model("qwen3"), **flags)


@pytest.mark.parametrize(
    "config",
    [
        BLOCKS | {"weight_block_size": [64, 64]},
        BLOCKS | {"fmt": "e5m2"},
        compressed("channel", type="int"),
        {"quant_method": "bitsandbytes"},
    ],
)
def test_other_quantised_checkpoints_are_refused(start, tmp_path, config):
    with pytest.raises(SluiceError, match="quantised weights with"):
        start(write(tmp_path / "model", {}, config))
