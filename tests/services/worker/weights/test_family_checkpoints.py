"""Tensors that a family takes apart: their other forms, and their faults."""

import numpy as np
import pytest

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights.load import checkpoint_reader, read_weights
from sluice.services.worker.weights.parameters import MetaParameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_model_config
from sluice.shared.model.quantization import read_quantization
from tests.family_models import family_tensors, write_family_model

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def served(runtime, tmp_path):
    def served(name, changes):
        tensors = {key: v for key, v in (family_tensors(name) | changes).items() if v is not None}
        folder = write_family_model(name, tmp_path, tensors=tensors)
        params, found = MetaParameters(runtime, "bfloat16", read_quantization(folder)), {}
        DecoderModel(read_model_config(folder), params, CacheLayout(16, "bfloat16"), 1)
        read_weights(params, checkpoint_reader(folder, params), found.__setitem__)
        return {key: values.tobytes() for key, values in found.items()}

    return served


def test_the_projections_of_a_layer_that_shares_kv_are_passed_over(served):
    unused = {"k_proj": (32, 64), "v_proj": (32, 64), "k_norm": (16,)}
    layer = "model.language_model.layers.3.self_attn"
    extra = {f"{layer}.{part}.weight": np.ones(shape, "f4") for part, shape in unused.items()}
    assert served("gemma4-small", extra) == served("gemma4-small", {})


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gpt_oss-mxfp4", {f"{DOWN}_scales": None}, "lacks .*down_proj_scales"),
        ("gpt_oss-mxfp4", {f"{DOWN}_blocks": None}, "lacks .*down_proj_blocks"),
        ("gpt_oss-mxfp4", {f"{DOWN}_scales": np.ones((6, 64, 3), "u1")}, "no weight in MXFP4"),
        ("gpt_oss-mxfp4", {f"{DOWN}_scales": np.ones((6, 64, 2), "f4")}, "no weight in MXFP4"),
        ("gpt_oss-mxfp4", {f"{DOWN}_scales": np.full((6, 64, 2), 255, "u1")}, "holds NaN"),
        ("gpt_oss-mxfp4", {DOWN: np.ones((6, 64, 64), "f4")}, "under two names"),
        ("gpt_oss", {DOWN: np.ones((64, 64), "f4")}, r"down_proj in .*\(64, 64\).*does not fit"),
        ("gpt_oss", {DOWN: np.ones((7, 64, 64), "f4")}, "experts.6.down_proj.weight, unknown"),
        ("gpt_oss", {f"{DOWN}_bias": np.ones(6, "f4")}, r"down_proj_bias in .*does not fit"),
        ("gemma3", {"model.norm.weight": np.ones(64, "f4")}, "model.norm.weight under two names"),
    ],
)
def test_a_faulty_tensor_is_named(served, name, changes, cause):
    with pytest.raises(SluiceError, match=cause):
        served(name, changes)
