"""A checkpoint's scales for FP8 KV, and the other ways in which exporters describe FP8."""

import json

import numpy as np
import pytest

from sluice.kernels.runtime.base import FP8
from sluice.shared.errors import SluiceError
from tests.services.worker.weights.test_folder_rules import stage
from tests.services.worker.weights.test_fp8 import (
    FORMATS,
    check_update_and_sleeps,
    publish,
    random_tensors,
    scores,
    write,
)

FP8_KV = {"kv_cache_dtype": "fp8"}
LAYERS = [f"model.layers.{n}.self_attn." for n in (0, 1)]
UP = "model.layers.0.mlp.up_proj.weight"
SPELLINGS = [
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
]


def scales(values, names=SPELLINGS[0], dtype=np.float32):
    pairs = list(zip(names, values, strict=True))
    return {layer + name: np.array(value, dtype) for layer in LAYERS for name, value in pairs}


def served_scales(worker):
    params = worker.lifecycle._model.params
    return [params.download(LAYERS[1] + name).item() for name in SPELLINGS[0]]


def with_large_values(tensors):
    """The same model, whose values are far beyond 448."""
    gains = {"v_proj.weight": 4096, "o_proj.weight": 1 / 4096}
    return {
        name: (values * gains.get(name.partition("self_attn.")[2], 1)).astype(values.dtype)
        for name, values in tensors.items()
    }


def test_scales_keep_large_values_from_saturating(start, tmp_path):
    tensors = random_tensors()
    scaled = write(tmp_path / "scaled", with_large_values(tensors) | scales([1, 4096]))
    plain = scores(start(write(tmp_path / "plain", tensors), **FP8_KV))
    assert scores(start(scaled, **FP8_KV)) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("names", SPELLINGS, ids=str)
def test_every_spelling_is_read(start, tmp_path, names):
    folder = write(tmp_path / "model", random_tensors() | scales([0.5, [3]], names, np.float16))
    assert served_scales(start(folder, **FP8_KV)) == [0.5, 3]


def test_one_scale_may_serve_both(start, tmp_path):
    folder = write(tmp_path / "model", random_tensors() | scales([2], ["kv_scale"]))
    assert served_scales(start(folder, **FP8_KV)) == [2, 2]


def test_scales_enter_the_digest_only_where_they_change_the_kv(start, tmp_path):
    plain = write(tmp_path / "plain", random_tensors())
    scaled = write(tmp_path / "scaled", random_tensors() | scales([0.5, 3]))
    workers = start(plain), start(scaled), start(plain, **FP8_KV), start(scaled, **FP8_KV)
    *same, other = (worker.lifecycle.weights_digest for worker in workers)
    assert len(set(same)) == 1 and other not in same


@pytest.mark.parametrize(("old", "new"), [({}, scales([0.3, 3])), (scales([0.3, 3]), {})])
def test_an_update_brings_its_own_scales_or_none(start, tmp_path, old, new):
    worker = start(write(tmp_path / "old", random_tensors() | old), **FP8_KV)
    folder = write(tmp_path / "new", random_tensors() | new)
    check_update_and_sleeps(worker, folder, lambda folder: start(folder, **FP8_KV))


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, [1, 2]], ids=str)
def test_a_scale_that_cannot_be_applied_is_named(start, tmp_path, value):
    folder = write(tmp_path / "model", random_tensors() | scales([value, 1]))
    with pytest.raises(SluiceError, match=r"self_attn\.k_scale"):
        start(folder, **FP8_KV)


def test_a_checkpoint_with_only_its_kv_calibrated_is_served_in_16_bits(start, tmp_path):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    config = {"quant_method": "compressed-tensors", "kv_cache_scheme": scheme}
    worker = start(write(tmp_path / "m", random_tensors() | scales([2, 3]), config), **FP8_KV)
    assert served_scales(worker) == [2, 3]
    assert worker.lifecycle._model.params.named[UP].dtype == "float32"


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_fp8_needs_no_flag(start, tmp_path, in_config):
    described = {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    stored = publish(random_tensors(), "by tensor")[0]
    folder = write(tmp_path / "model", stored, described if in_config else None)
    if not in_config:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    assert start(folder).lifecycle._model.params.download(UP).tobytes() == stored[UP].tobytes()


def test_layers_that_no_group_targets_stay_as_they_are(start, tmp_path):
    config = json.loads(json.dumps(FORMATS["by row"][0]))
    config["config_groups"]["group_0"]["targets"] = ["re:.*self_attn.*"]
    folder = write(tmp_path / "model", publish(random_tensors(), "by row", "mlp")[0], config)
    slots = start(folder).lifecycle._model.params.named
    assert (slots[UP].dtype, slots[LAYERS[0] + "o_proj.weight"].dtype) == ("float32", FP8)


def test_weights_that_were_rotated_are_refused(start, tmp_path):
    config = FORMATS["by row"][0] | {"transform_config": {"config_groups": {"u": {}}}}
    with pytest.raises(SluiceError, match="transform_config"):
        start(write(tmp_path / "model", publish(random_tensors(), "by row")[0], config))


def nan_scale(stored):
    stored[UP + "_scale"][3] = np.nan


def nan_weight(stored):
    stored[UP][3, 3] = np.nan


def scale_of_a_wide_weight(stored):
    stored[UP] = stored[UP].astype(np.float32)


def two_scales(stored):
    stored[UP + "_scale_inv"] = stored[UP + "_scale"]


def too_large_to_quantise(stored):
    stored[UP] = np.full(stored[UP].shape, np.finfo(np.float32).max)
    del stored[UP + "_scale"]


@pytest.mark.parametrize(
    "damage", [nan_scale, nan_weight, scale_of_a_wide_weight, two_scales, too_large_to_quantise]
)
def test_a_faulty_weight_in_fp8_is_named_at_a_start_and_in_an_update(start, tmp_path, damage):
    config, stored = FORMATS["by row"][0], publish(random_tensors(), "by row")[0]
    worker = start(write(tmp_path / "old", stored, config))
    damage(stored)
    with pytest.raises(SluiceError, match=UP):
        start(write(tmp_path / "new", stored, config))
    assert UP in stage(worker, tmp_path / "new").error
