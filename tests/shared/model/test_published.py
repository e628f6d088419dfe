"""Each published size's config is accepted, and what cannot be honoured is refused by name.

tests/data/weight_counts.json has transformers' count of each text model's weights. Three shapes are
always held to it, and so is each published config, as NAME.json, in the folder $MODEL_CONFIGS.
"""

import json
import math
import os
from pathlib import Path

import pytest

from benchmarks.shapes import shape_of
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights.parameters import MetaParameters, is_weight_scale
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import check_overrides, read_model_config
from sluice.shared.model.folder import read_eos_ids
from sluice.shared.model.quantization import parse_quantization, read_quantization
from tests.family_models import FAMILY_CONFIGS, FULL, SLIDING
from tests.support import DATA

COUNTS = json.loads((DATA / "weight_counts.json").read_text())
SHAPES = {"Qwen3.5-9B": "qwen3.5-9b", "gemma-4-12B": "gemma4-12b", "gpt-oss-20b": "gpt-oss-20b"}
PUBLISHED = {name: shape_of(shape) for name, shape in SHAPES.items()} | {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(os.environ.get("MODEL_CONFIGS", os.devnull)).glob("*.json"))
}
INT8 = {"type": "int", "num_bits": 8, "strategy": "group"}


@pytest.fixture
def write(tmp_path):
    def write(name, outer=None, **changes):
        config = dict(FAMILY_CONFIGS.get(name) or PUBLISHED[name])
        if "text_config" in config:
            changes = {"text_config": config["text_config"] | changes}
        (tmp_path / "config.json").write_text(json.dumps(config | changes | (outer or {})))
        return tmp_path

    return write


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_a_model_of_the_published_size(runtime, write, name):
    config = read_model_config(folder := write(name))
    params = MetaParameters(runtime, "bfloat16", read_quantization(folder))
    model = DecoderModel(config, params, CacheLayout(16, "bfloat16"), 1)
    counts = [
        math.prod(param.shape) * (8 if key in params.four_bit else 1)  # codes in a word
        for key, param in params.named.items()
        if ".weight_" not in key and key not in params.ties  # no scales
    ]
    assert sum(counts) == COUNTS[name]
    assert config.context_length(None) == config.max_position_embeddings
    assert len(model.abridged().layers) <= 6
    assert config.share(2) != config


def test_gemma_3_takes_the_keys_that_its_larger_sizes_leave_out_from_the_defaults(write):
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    layers = read_model_config(write("gemma3", {"text_config": text})).layers
    ropes = [(layer.mixer.rope.rope_theta, layer.mixer.rope.factor) for layer in layers[4:6]]
    assert ropes == [(1e4, 1), (1e6, 8)]


def test_an_override_reaches_the_text_model_nested_or_not(write):
    folder, plain = write("gemma4-small"), {"sliding_window": 9}
    for overrides in (plain, {"text_config": plain}):
        check_overrides(folder, overrides)
        assert read_model_config(folder, overrides).layers[0].mixer.sliding_window == 9
    with pytest.raises(SluiceError, match="sets sliding_windows, which Sluice does not read"):
        check_overrides(folder, {"text_config": {"sliding_windows": 9}})


def test_the_outer_config_decides_the_eos_and_the_tie_where_it_has_them(write):
    assert read_eos_ids(write("gemma4-small")) == {1}
    folder = write("gemma4-small", {"eos_token_id": [1, 7], "tie_word_embeddings": False})
    assert read_eos_ids(folder) == {1, 7}
    assert not read_model_config(folder).tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "entry", "spared"),
    [
        ("gemma3", "model.language_model.layers.1.mlp*", ".1.mlp."),
        ("gemma3", r"re:language_model\.model\.layers\.1\.mlp", ".1.mlp."),
        ("gemma4-experts", "model.language_model.layers.1.experts", ".1.mlp.experts."),
        ("qwen3_5_moe", r"re:.*\.shared_expert\..*", ".shared_experts."),
        ("qwen3_5_moe", "re:.*in_proj_(qkv|z)$", ".in_proj_"),
    ],
)
def test_fp8_spares_a_module_under_its_stored_name(runtime, write, name, entry, spared):
    def in_fp8(*entries):
        quantization = parse_quantization({"quant_method": "fp8", "ignore": entries})
        params = MetaParameters(runtime, "bfloat16", quantization)
        DecoderModel(read_model_config(write(name)), params, CacheLayout(16, "bfloat16"), 1)
        return {key for key in params.named if is_weight_scale(key)}

    assert (
        in_fp8(entry, "model.visual") == {key for key in in_fp8() if spared not in key} != in_fp8()
    )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("mistral", {"quantization_config": {"quant_method": "mxfp4"}}, "quantised weights"),
        ("ministral", {"layer_types": [FULL]}, "layer_types"),
        ("ministral3", {"model_type": "mistral4"}, "the model type 'mistral4'"),
        ("ministral3", {"outer": {"model_type": "llava"}}, "the model type 'llava'"),
        ("ministral3", {"rope_parameters": {"rope_theta": 9}}, "llama_4_scaling_beta"),
        ("glm4_moe", {"partial_rotary_factor": 0.1}, "even head_dim"),
        ("glm4_moe", {"use_sliding_window": True}, "sliding-window"),
        (
            "kimi_k2",
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": {"group_0": {"weights": INT8}},
                }
            },
            "INT of 8 bits",
        ),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"shared_intermediate_size": 32}, "shared_intermediate_size"),
        ("gpt_oss", {"layer_types": [SLIDING, "chunked_attention"]}, "layer_types"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8}}, "Rename it to rope_type"),
        ("gemma3", {"hidden_activation": "gelu"}, "the activation 'gelu'"),
        ("gemma3", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters needs a rope"),
        ("gemma4_unified", {"use_bidirectional_attention": "all"}, "both directions"),
        ("gemma4_unified", {"per_layer_config": {"2": {"sliding_window": 4}}}, "own sliding_w"),
        ("gemma4_unified", {"num_global_key_value_heads": 3}, "no equal groups"),
        ("gemma4-experts", {"top_k_experts": None}, "has no 'top_k_experts'"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves layer 2"),
        ("gemma4-small", {"per_layer_config": {"4": {"head_dim": 8}}}, "other heads than layer 2"),
        ("gemma4-small", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(write, name, changes, cause):
    with pytest.raises(SluiceError, match=rf"config\.json.*{cause}"):
        read_model_config(write(name, **changes))
