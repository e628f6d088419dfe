"""Checkpoints of sparse models: experts one by one or stacked, draft layers, FP8, dummy weights."""

import json
import re

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights.checkpoint import read_checkpoint, safe_copy
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.load import checkpoint_reader, read_weights, tensor_digests
from sluice.services.worker.weights.parameters import MetaParameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import joint_digest
from sluice.shared.model.config import read_model_config
from sluice.shared.protocol.messages import StageWeights
from tests.services.worker.weights import test_fp8
from tests.services.worker.weights.test_fp8 import FORMATS, scores
from tests.tiny_models import COMMON, SPARSE, sparse_shapes, tiny_tensors

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(.*)")
EXPERTS = "model.layers.1.mlp.experts"
# Whole blocks of 128, but for kv_a_proj_with_mqa, kv_b_proj and the indexer's wk, as published.
BLOCKY = dict.fromkeys(["hidden_size", "intermediate_size", "q_lora_rank", "kv_lora_rank"], 128)
BLOCKY |= {"moe_intermediate_size": 128, "qk_nope_head_dim": 48, "v_head_dim": 32}
BLOCKY |= {"num_hidden_layers": 2, "index_topk": 64}


@pytest.fixture
def write(tmp_path_factory):
    def write(name, tensors, **changes):
        folder = test_fp8.write(tmp_path_factory.mktemp("checkpoint"), tensors)
        (folder / "config.json").write_text(json.dumps(COMMON | SPARSE[name] | changes))
        return folder

    return write


def stacked(tensors):
    """As transformers holds them in memory."""
    result, stacks = {}, {}
    for name, values in tensors.items():
        if match := EXPERT.fullmatch(name):
            module, expert, part, suffix = match.groups()
            stack = f"{module}.{'down' if part == 'down' else 'gate_up'}_proj{suffix}"
            stacks.setdefault(stack, {}).setdefault(int(expert), []).append(np.atleast_2d(values))
        else:
            result[name.replace("mlp.moe_statics", "mlp.gate.moe_statics")] = values
    for name, experts in stacks.items():
        result[name] = np.stack([np.concatenate(experts[n]) for n in range(len(experts))])
    return result


@pytest.mark.parametrize("name", ["qwen3_moe-unnormed", "ernie4_5_moe", "deepseek_v32"])
def test_stacked_experts_and_draft_layers_leave_the_weights_the_same(start, write, name):
    tensors, extra = tiny_tensors(name), np.ones((3, 3), "f4")
    drafts = ["model.mtp_block.0.mlp.up_proj.weight", "model.mtp_emb_norm.0.weight"]
    if name != "ernie4_5_moe":
        parts = ["eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj"]
        drafts = [f"model.layers.3.{part}.weight" for part in parts]
    forms = tensors, stacked(tensors), tensors | dict.fromkeys(drafts, extra)
    assert len({start(write(name, form)).lifecycle.weights_digest for form in forms}) == 1


def test_a_layer_that_takes_its_indices_from_another_ignores_its_stored_indexer(start, write):
    every = sparse_shapes("glm_moe_dsa", index_topk_pattern="FFFF")
    tensors = tiny_tensors("glm_moe_dsa")
    more = {name: np.ones(shape, "f4") for name, shape in every.items()} | tensors
    assert len(more) > len(tensors)
    workers = [start(write("glm_moe_dsa", form)) for form in (tensors, more)]
    assert workers[0].lifecycle.weights_digest == workers[1].lifecycle.weights_digest


def test_the_empty_tensors_that_transformers_saves_for_no_shared_experts_are_ignored(start, write):
    shapes = sparse_shapes("deepseek_v3", n_shared_experts=0)
    saved = {name: np.ones(shape, "f4") for name, shape in shapes.items()}
    bare = {name: values for name, values in saved.items() if values.size}
    assert len(bare) < len(saved)
    workers = [start(write("deepseek_v3", form, n_shared_experts=0)) for form in (saved, bare)]
    assert workers[0].lifecycle.weights_digest == workers[1].lifecycle.weights_digest


def changed(tensors, name, change):
    return tensors | {name: np.ascontiguousarray(change(tensors[name]))}


FAULTS = {
    "a missing expert": (
        lambda t: changed(stacked(t), f"{EXPERTS}.down_proj", lambda v: v[:-1]),
        r"lacks .*experts\.11\.down_proj",
    ),
    "a transposed stack": (
        lambda t: changed(stacked(t), f"{EXPERTS}.down_proj", lambda v: v.mT),
        r"down_proj.*\(32, 64\).*\(64, 32\)",
    ),
    "a flattened stack": (
        lambda t: changed(stacked(t), f"{EXPERTS}.gate_up_proj", lambda v: v.reshape(-1, 64)),
        "gate_up_proj.*no stack of experts",
    ),
    "both forms": (lambda t: t | stacked(t), "under two names"),
    "a layer too many": (
        lambda t: t | {"model.layers.3.input_layernorm.weight": np.ones(64, "f4")},
        r"has model\.layers\.3",
    ),
    "a router in FP8": (
        lambda t: changed(t, "model.layers.1.mlp.gate.weight", fp8.narrow),
        r"gate\.weight in FP8",
    ),
    "FP8 with no scale": (
        lambda t: changed(t, "model.layers.1.self_attn.kv_b_proj.weight", fp8.narrow),
        r"lacks .*kv_b_proj\.weight_scale",
    ),
    "misshapen scales": (
        lambda t: (
            changed(t, "model.layers.1.self_attn.kv_b_proj.weight", fp8.narrow)
            | {"model.layers.1.self_attn.kv_b_proj.weight_scale_inv": np.ones((3, 1), "f4")}
        ),
        r"kv_b_proj\.weight_scale.*\(3, 1\).*\(2, 1\)",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_its_cause(start, write, fault):
    damage, cause = FAULTS[fault]
    with pytest.raises(SluiceError, match=cause):
        start(write("deepseek_v32", damage(tiny_tensors("deepseek_v32"))))


def test_an_fp8_cache_is_refused_for_latent_attention_alone(start, tiny_model):
    with pytest.raises(SluiceError, match=r"deepseek_v3 .*--kv-cache-dtype fp8"):
        start(tiny_model("deepseek_v3"), kv_cache_dtype="fp8")
    assert np.isfinite(scores(start(tiny_model("qwen3_moe"), kv_cache_dtype="fp8"))).all()


def blocky_tensors(seed=0):
    """Each square of a weight has a size of its own, so that a misplaced scale shows."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in sparse_shapes("deepseek_v32", **BLOCKY).items():
        values = rng.normal(1, 0.1, shape) if "norm" in name else rng.normal(0, 0.06, shape)
        if len(shape) == 2:
            sizes = rng.uniform(0.3, 2, [-(-side // 128) for side in shape])
            values *= np.kron(sizes, np.ones((128, 128)))[: shape[0], : shape[1]]
        tensors[name] = values.astype(NUMPY_TYPES["bfloat16"])
    return tensors


def publish(tensors, form):
    """The checkpoint, and the weights that it stands for."""
    _, (lines, columns), suffix, _ = FORMATS[form]
    stored, meant = dict(tensors), dict(tensors)
    for name in filter(re.compile(r"(?<!weights)_proj|\.wk|\.wq_b").search, tensors):
        weight = tensors[name].astype("f4")
        height, width = lines or weight.shape[0], columns or weight.shape[1]
        tops = np.maximum.reduceat(np.abs(weight), range(0, len(weight), height))
        scales = np.maximum.reduceat(tops, range(0, weight.shape[1], width), axis=1) / 440
        spread = np.kron(scales, np.ones((height, width), "f4"))[: len(weight), : weight.shape[1]]
        stored[name] = (weight / spread).astype(NUMPY_TYPES[FP8])
        stored[f"{name}_scale{suffix}"] = scales if lines else scales.reshape(())
        meant[name] = stored[name].astype("f4") * spread
    return stored, meant


@pytest.mark.parametrize("form", ["by tensor", "by row", "by block"])
def test_published_fp8_is_served_as_it_is_or_widened(start, write, form):
    stored, meant = publish(blocky_tensors(), form)
    config = BLOCKY | {"quantization_config": FORMATS[form][0]}
    worker = start(write("deepseek_v32", stored, **config))
    params, attention = worker.lifecycle._model.params, "model.layers.1.self_attn"
    for name in [f"{EXPERTS}.7.up_proj.weight", f"{attention}.indexer.wq_b.weight"]:
        assert params.download(name).tobytes() == stored[name].tobytes()
    for part in ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "indexer.wk"]:
        name = f"{attention}.{part}.weight"
        assert np.array_equal(params.download(name), meant[name])
    error = np.abs(scores(worker) - scores(start(write("deepseek_v32", meant, **BLOCKY))))
    assert 0 < np.median(error) < 0.05  # inputs are rounded too, and that may change an expert
    again = start(write("deepseek_v32", stacked(stored), **config))
    assert again.lifecycle.weights_digest == worker.lifecycle.weights_digest


def test_experts_are_quantised_on_load_with_one_search_for_scales(start, write, monkeypatch):
    searches, search = [], fp8.choose_scales
    monkeypatch.setattr(fp8, "choose_scales", lambda *args: searches.append(1) or search(*args))
    folder = write("deepseek_v32", blocky_tensors(), **BLOCKY)
    worker = start(folder, quantization="fp8")
    slots = worker.lifecycle._model.params.named
    in_fp8 = {name for name, slot in slots.items() if slot.dtype == FP8}
    assert len(searches) == len(in_fp8)
    assert set(filter(EXPERT.fullmatch, blocky_tensors())) < in_fp8
    assert not any(re.search(r"mlp\.gate\.|kv_|q_a_|\.wk|weights_proj", name) for name in in_fp8)
    assert 0 < np.median(np.abs(scores(worker) - scores(start(folder)))) < 0.08


def test_an_update_in_fp8_and_sleeps_give_what_a_fresh_start_does(start, write):
    config = BLOCKY | {"quantization_config": FORMATS["by block"][0]}
    old, new = (publish(blocky_tensors(seed), "by block")[0] for seed in (0, 1))
    worker = start(write("deepseek_v32", old, **config))
    test_fp8.check_update_and_sleeps(worker, write("deepseek_v32", stacked(new), **config), start)


def test_an_update_to_a_16_bit_model_keeps_its_routers_in_fp32(runtime, tiny_model, tmp_path):
    folder, meta_params = tiny_model("deepseek_v3"), MetaParameters(runtime, "bfloat16")
    config = read_model_config(folder)
    DecoderModel(config, meta_params, CacheLayout(16, "bfloat16"), 1)
    assert meta_params.named["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == "float32"
    tensors = {}
    read_weights(meta_params, checkpoint_reader(folder, meta_params), tensors.__setitem__)
    at_the_start = joint_digest(tensor_digests(tensors))
    staged = WeightKeeper(tmp_path, config, meta_params).stage(StageWeights("update", str(folder)))
    assert staged.result(60).prepared.digest == at_the_start


def test_reading_a_checkpoint_that_a_trainer_has_truncated_is_an_error_and_no_crash(write):
    folder = write("deepseek_v3", tiny_tensors("deepseek_v3"))
    mapped = read_checkpoint(folder)["lm_head.weight"]
    assert np.array_equal(safe_copy(mapped), mapped)
    (folder / "model.safetensors").write_bytes(b"")
    try:  # not pytest.raises, as a report of its failure would print the mapped array
        safe_copy(mapped)
    except SluiceError as error:
        assert "truncated" in str(error)
        return
    pytest.fail("it was read", pytrace=False)


def test_dummy_experts_differ_and_are_the_same_at_every_start(start, tiny_model):
    first, second = (start(tiny_model("glm_moe_dsa"), load_format="dummy") for _ in range(2))
    assert first.lifecycle.weights_digest == second.lifecycle.weights_digest
    params = first.lifecycle._model.params
    names = list(filter(EXPERT.fullmatch, params.named))
    assert len({params.download(name).tobytes() for name in names}) == len(names) > 0
    assert np.isfinite(scores(first)).all()
