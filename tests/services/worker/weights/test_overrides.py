"""--hf-overrides gives the model that an edited config.json would, at a start and ever after."""

import pytest

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import check_overrides, read_model_config
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import Reset
from tests.saved_checkpoints import CASES, HEAD, TIED, YARN, save, without
from tests.services.worker.weights.test_folder_rules import NO_HEAD, assert_serves, stage, update
from tests.tiny_models import tiny_tensors

STRETCHED = "yarn with no factor"
LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}


def test_they_hold_for_a_start_an_update_and_a_wake_and_enter_the_cache_key(start, tmp_path):
    overrides = {"rope_parameters": YARN | {"factor": None}}
    worker = start(save(tmp_path / "first", rope_scaling=LINEAR), hf_overrides=overrides)
    assert_serves(worker, STRETCHED)
    for folder in (save(tmp_path / "as trained"), CASES[STRETCHED](tmp_path / "as served")):
        update(worker, folder)
        worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
        assert_serves(worker, STRETCHED)
    assert "rms_norm_eps" in stage(worker, save(tmp_path / "other", rms_norm_eps=0.1)).error
    keys = worker.handle(Reset("keys")).cache_layout
    assert keys != start(tmp_path / "first").handle(Reset("keys")).cache_layout


def test_an_override_that_ties_the_head_holds_for_the_weights_too(start, tmp_path):
    headless = save(tmp_path / "model", without(tiny_tensors("qwen3"), HEAD))
    worker = start(headless, hf_overrides=TIED)
    update(worker, headless)
    assert_serves(worker, NO_HEAD)


@pytest.mark.parametrize(
    ("written", "overrides", "rope"),
    [
        ({"rope_parameters": PLAIN}, {"rope_scaling": LINEAR}, ("linear", 5e5)),
        ({"rope_parameters": PLAIN}, {"rope_theta": 7.0}, ("default", 7.0)),
        ({"rope_parameters": PLAIN | LINEAR}, {"rope_scaling": None}, ("default", 5e5)),
        ({"rope_scaling": LINEAR, "rope_theta": 7.0}, {"rope_parameters": PLAIN}, ("default", 5e5)),
    ],
)
def test_a_rope_is_overridden_under_either_name(tmp_path, written, overrides, rope):
    check_overrides(save(tmp_path, **written), overrides)
    [found] = read_model_config(tmp_path, overrides).ropes
    assert (found.rope_type, found.rope_theta) == rope


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalling": LINEAR}, "sets rope_scalling, which Sluice does not read for qwen3"),
        ({"rope_parameters": {"factor": 2}}, "its factor needs a rope_type"),
        ({"hidden_act": "gelu"}, "with --hf-overrides asks for the activation 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "the quant_method hqq"),
    ],
)
def test_an_override_that_would_not_be_applied_is_refused(tmp_path, overrides, message):
    with pytest.raises(SluiceError, match=message):
        check_overrides(save(tmp_path), overrides)


def test_auto_cuts_the_context_to_the_pool_and_a_16_bit_type_starts(start, tmp_path, caplog):
    caplog.set_level("INFO")
    settings = {"max_model_len": "auto", "num_device_blocks": 9, "block_size": 16}
    worker = start(save(tmp_path / "model"), dtype="bfloat16", **settings)
    assert worker.lifecycle.capacity.max_model_len == 144
    said = [line for line in caplog.messages if "computes in float32" in line]
    assert len(said) == (worker.lifecycle._builder.runtime.device.kind == "cpu")
