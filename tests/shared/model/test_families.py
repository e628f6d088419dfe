"""The config.json of sparse models: published ones, each spelling, and what is refused."""

import json
import math

import pytest

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights.parameters import SCALE, MetaParameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import check_overrides, read_model_config
from sluice.shared.model.quantization import read_quantization
from tests.support import DATA
from tests.tiny_models import COMMON, SPARSE

PUBLISHED = json.loads((DATA / "published_configs.json").read_text())
# As transformers counts them, and the numbers that a token takes in the cache.
SIZES = {
    "Qwen3-30B-A3B-FP8": (30_532_122_624, 48 * 2 * 4 * 128),
    "ERNIE-4.5-21B-A3B": (21_825_437_888, 28 * 2 * 4 * 128),
    "DeepSeek-V3": (671_026_419_200, 61 * 576),
    "DeepSeek-V3.2": (671_877_944_064, 61 * (576 + 128)),
    "GLM-5.2": (743_377_019_904, 78 * 576 + 21 * 128),
}


@pytest.fixture
def read(tmp_path):
    def read(name, drop=(), **changes):
        config = PUBLISHED.get(name) or COMMON | SPARSE[name]
        kept = {key: value for key, value in config.items() if key not in drop}
        (tmp_path / "config.json").write_text(json.dumps(kept | changes))
        return read_model_config(tmp_path)

    return read


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_a_model_of_the_published_size(runtime, read, tmp_path, name):
    config, layout = read(name), CacheLayout(1, "bfloat16")
    meta_params = MetaParameters(runtime, "bfloat16", read_quantization(tmp_path))
    model = DecoderModel(config, meta_params, layout, 1)
    shapes = [
        slot.shape
        for name, slot in meta_params.named.items()
        if not name.endswith(SCALE) and name not in meta_params.ties
    ]
    assert (sum(map(math.prod, shapes)), layout.block_elements) == SIZES[name]
    assert len(model.abridged().layers) <= 5


@pytest.mark.parametrize(
    ("name", "key", "other"),
    [
        ("qwen3_moe", "num_experts", "num_local_experts"),
        ("ernie4_5_moe", "moe_num_experts", "num_experts"),
        ("ernie4_5_moe", "moe_k", "num_experts_per_tok"),
        ("deepseek_v3", "n_routed_experts", "num_local_experts"),
        ("glm_moe_dsa", "n_routed_experts", "num_experts"),
    ],
)
def test_either_spelling_of_a_count_gives_the_same_model(read, name, key, other):
    value = SPARSE[name][key]
    assert read(name, [key], **{other: value}) == read(name, **{other: value}) == read(name)
    with pytest.raises(SluiceError, match=f"({key} and {other}|{other} and {key}) differ"):
        read(name, **{other: value + 1})


@pytest.mark.parametrize(
    "sharing",
    [
        {"indexer_types": ["full", "shared", "full", "shared", "full"]},
        {"index_topk_pattern": ["full", "shared", "full", "shared"]},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
    ids=lambda sharing: next(iter(sharing)),
)
def test_every_spelling_of_shared_indices_gives_the_same_model(read, sharing):
    assert read("glm_moe_dsa", ["index_topk_pattern"], **sharing) == read("glm_moe_dsa")


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "GLM-5.2"])
def test_vllms_index_cache_gives_an_indexer_to_every_fourth_layer(read, tmp_path, name):
    read(name, ["indexer_types", "index_skip_topk_offset"])
    check_overrides(tmp_path, overrides := {"use_index_cache": True, "index_topk_freq": 4})
    layers = read_model_config(tmp_path, overrides).layers[:12]
    assert [n for n, layer in enumerate(layers) if layer.mixer.indexer] == [0, 1, 5, 9]


def test_ernie_has_experts_at_its_interval_between_its_first_and_last_layer(read):
    bounds = {"moe_layer_start_index": 2, "moe_layer_end_index": 8, "moe_layer_interval": 2}
    layers = read("ERNIE-4.5-21B-A3B", **bounds).layers
    assert [number for number, layer in enumerate(layers) if layer.experts] == [3, 5, 7]


def test_a_model_cut_to_its_dense_layers_has_no_experts(read):
    assert read("DeepSeek-V3.2", num_hidden_layers=2).experts is None


def test_a_window_is_chosen_by_its_size_unless_it_is_switched_off(read):
    for name in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa"):
        latent = read(name, sliding_window=9).layers[0].mixer
        assert (latent.sliding_window, latent.indexer) == (9, None)
        assert read(name, sliding_window=9, use_sliding_window=False) == read(name)


def test_the_fingerprint_covers_what_changes_the_output_and_not_the_draft_layers(read):
    changes = [{}, {"index_topk": 9}, {"sliding_window": 9}, {"routed_scaling_factor": 2}]
    assert len({read("DeepSeek-V3.2", **change).fingerprint for change in changes}) == len(changes)
    assert read("DeepSeek-V3.2", ["num_nextn_predict_layers"]) == read("DeepSeek-V3.2")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", {"use_sliding_window": True}, "sliding-window"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, of 8"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"moe_intermediate_size": -1}, "moe_intermediate_size"),
        ("qwen3_moe", {"num_experts": "many"}, "num_experts"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("qwen3_moe", {"mlp_only_layers": ["first"]}, "mlp_only_layers"),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min"),
        ("ernie4_5_moe", {"moe_k": [6, 6]}, "moe_k"),
        ("ernie4_5_moe", {"moe_k": 0}, "moe_k is 0"),
        ("deepseek_v3", {"n_routed_experts": 0}, "n_routed_experts is 0"),
        ("deepseek_v3", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "7, of 6"),
        ("deepseek_v3", {"qk_rope_head_dim": 15}, "qk_rope_head_dim"),
        ("deepseek_v3", {"sliding_window": 0}, "sliding_window"),
        ("deepseek_v3", {"use_sliding_window": True}, "has no 'sliding_window'"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim"),
        ("deepseek_v32", {"index_topk_freq": 2}, "index_topk_freq"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFFF"}, "first layer"),
        ("glm_moe_dsa", {"index_topk_pattern": "FS"}, "index_topk_pattern.*each of 4"),
        ("glm_moe_dsa", {"mlp_layer_types": ["moe"] * 4}, "mlp_layer_types"),
        ("glm_moe_dsa", {"mlp_layer_types": 3}, "mlp_layer_types"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(read, name, changes, cause):
    with pytest.raises(SluiceError, match=rf"config\.json.*{cause}"):
        read(name, **changes)
