"""Whole models in 4 bits: each published format, ranks, sleeps, updates, pushes and refusals."""

import json
import random
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from sluice.kernels.four_bit import dequantize
from sluice.services.worker.weights.four_bit.packings import PACKINGS
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import read_model_config
from sluice.shared.model.format_checks import check_widths
from sluice.shared.model.quantization import MXFP4, NVFP4, parse_quantization, read_quantization
from sluice.shared.model.weight_formats import FACTORS, SCALES, WIDE, FourBit, Fp8
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import ChoiceParams, Reset
from tests import four_bit_models as models
from tests.family_models import draw_tensors, family_golden, write_family_model
from tests.four_bit_models import (
    AWQ,
    CASES,
    GPTQ,
    MODELOPT,
    four_bit_golden,
    four_bit_tensors,
    hash_of,
    int4,
    write_four_bit_model,
)
from tests.services.worker.driver import generate, start_worker
from tests.services.worker.models.test_family_models import OTHERS, outputs
from tests.services.worker.tensor_parallel.test_ranks import socket_ends
from tests.services.worker.weights.pushing import Pusher, in_buckets
from tests.services.worker.weights.test_folder_rules import stage, update
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS

LAYER = "model.layers.0"
Q, K, UP = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.k_proj", f"{LAYER}.mlp.up_proj"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("four-bit")
    return {name: write_four_bit_model(name, root / name) for name in CASES}


@pytest.fixture
def start(cpu_runtime, tmp_path):
    settings = {"data_dir": tmp_path / "data", "num_device_blocks": 160}
    return lambda folder, **more: start_worker(cpu_runtime, folder, False, **settings | more)


def params_of(worker):
    return worker.lifecycle._model.params


def assert_goldens(found, name, count=OUTPUT_TOKENS):
    for (tokens, logprobs), golden in zip(found, four_bit_golden(name)["results"], strict=True):
        assert tokens == golden["output_ids"][:count]
        assert logprobs == pytest.approx(golden["output_logprobs"][:count], abs=5e-4)


@pytest.mark.parametrize("name", CASES)
def test_its_librarys_checkpoint_matches_transformers_alone_and_in_a_crowd(start, folders, name):
    assert hash_of(four_bit_tensors(name)[0]) == four_bit_golden(name)["hash"]
    worker = start(folders[name])
    alone = [outputs(worker, [prompt])[0] for prompt in PROMPTS]
    assert_goldens(alone, name)
    assert outputs(worker, OTHERS + PROMPTS)[len(OTHERS) :] == alone
    named = params_of(worker).named
    packed = [key for key in named if is_mlp(key) or key.endswith("o_proj.weight")]
    assert {named[key].dtype for key in packed} == {"int32"}


def is_mlp(name):
    return ".mlp." in name and name.endswith("_proj.weight")


def test_so_do_the_reference_ops(start, folders):
    found = outputs(start(folders["gptq-experts"], cpu_ops="paddle"), tokens=3)
    assert_goldens(found, "gptq-experts", 3)


@pytest.mark.parametrize("name", ["int4-asymmetric", "nvfp4-modelopt"])
def test_so_do_the_triton_ops(triton_runtime, folders, name):
    """A card runs in fp16, where a token may differ, so there the golden tokens are scored."""
    on_card, golden = triton_runtime.device.kind == "cuda", four_bit_golden(name)["results"][0]
    settings = {"dtype": "float16", "max_num_batched_tokens": 16, "max_num_seqs": 4}
    worker = start_worker(triton_runtime, folders[name], True, **settings)
    count = OUTPUT_TOKENS if on_card else 3
    prompt = PROMPTS[0] + golden["output_ids"][:count]
    [deltas] = generate(worker, [prompt], ChoiceParams(1, prompt_logprobs=0))
    scores = np.array(deltas[0].prompt_scores.logprobs[-count:])
    errors = np.abs(scores - golden["output_logprobs"][:count])
    assert np.median(errors) < 0.05 if on_card else errors.max() < 5e-4
    if on_card:
        assert outputs(worker, OTHERS + PROMPTS[:1])[-1:] == outputs(worker, PROMPTS[:1])


def test_so_do_two_ranks(start, folders, tmp_path):
    uneven = write_wider_experts(tmp_path / "uneven")
    names = ["awq", "awq-hybrid", "gptq", "int4-latent", "nvfp4-modelopt"]
    ranks, module = [], [sys.executable, "-m", "tests.services.worker.models.two_ranks"]
    try:
        for rank, own in enumerate(socket_ends()):
            command = [*module, str(rank), json.dumps(own), *(folders[name] for name in names)]
            command.append(uneven)
            options = {"cwd": Path(__file__).parents[4], "pass_fds": own, "stdout": subprocess.PIPE}
            ranks.append(subprocess.Popen(command, **options))
        printed = [process.communicate(timeout=600)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    first, second = (json.loads(text.splitlines()[-1]) for text in printed)
    assert first == second
    for name in names:
        assert_goldens(first[str(folders[name])], name)
    for shared, alone in zip(first[str(uneven)], outputs(start(uneven)), strict=True):
        assert shared[0] == alone[0] and shared[1] == pytest.approx(alone[1], abs=5e-4)


def write_wider_experts(folder):
    """Write gpt-oss with experts of three groups, which two ranks cannot share equally."""
    shapes = dict(family_golden(name := "gpt_oss-mxfp4")["saved"])
    for key, shape in shapes.items():
        if "gate_up_proj" in key:
            shapes[key] = [shape[0], 2 * 96, *shape[2:]]
        elif key.endswith(("down_proj_blocks", "down_proj_scales")):
            shapes[key] = [*shape[:2], 3, *shape[3:]]
    return write_family_model(name, folder, tensors=draw_tensors(shapes, 0), intermediate_size=96)


@pytest.mark.parametrize("name", ["awq-hybrid", "gptq", "int4-latent", "nvfp4-modelopt"])
def test_dummy_weights_give_way_to_pushes_an_update_and_sleeps(start, folders, name):
    worker = start(folders[name], load_format="dummy")
    assert np.isfinite(outputs(worker, PROMPTS[:1], 2)[0][1]).all()
    pusher, dice = Pusher.to(worker.lifecycle), random.Random(0)
    other = pusher.push(*in_buckets(four_bit_tensors(name, 1)[0], dice))
    worker.handle(Reset("pushed", other))
    digest = update(worker, folders[name]).digest
    for level in (1, 2):
        worker.handle(Reset("asleep", None, MEMORY_TAGS, level))
        assert_goldens(outputs(worker, tokens=2), name, 2)
    assert (
        pusher.push(*in_buckets(four_bit_tensors(name)[0], dice)).digest == digest != other.digest
    )


def test_a_partial_push_takes_whole_weights(start, folders, tmp_path):
    worker, old, new = start(folders["gptq"]), *(four_bit_tensors("gptq", n)[0] for n in (0, 1))
    pusher = Pusher.to(worker.lifecycle)

    def of(*modules):
        return {name: values for name, values in new.items() if name.startswith(modules)}

    mixed = write_four_bit_model("gptq", tmp_path / "mixed", old | of(f"{LAYER}.mlp"))
    assert pusher.push(of(f"{LAYER}.mlp"), partial=True).digest == stage(worker, mixed).digest
    for tensors, cause in [
        (of(f"{UP}.q", f"{UP}.g"), f"lacks {UP}.scales"),
        (of(UP), "up_proj.weight and .*gate_proj.weight run as one"),
        ({f"{UP}.weight": np.ones((192, 64), "f4")}, "is float32, and it is served in asymmetric"),
        ({"model.layers.7.mlp.up_proj.scales": np.ones(1, "f2")}, "the served model has not"),
    ]:
        with pytest.raises(SluiceError, match=cause):
            pusher.push(tensors, partial=True)


def test_rounds_of_an_unmarked_push_never_mix(start, folders):
    """A failed round's piece completes a weight of the next, before a repeat gives it away."""
    worker, old, new = start(folders["awq"]), *(four_bit_tensors("awq", n)[0] for n in (1, 0))
    pusher, stale = Pusher.to(worker.lifecycle), f"{UP}.scales"
    pusher.call("bucket", {stale: old[stale]})
    assert not pusher.call(
        "bucket", {k: v for k, v in new.items() if k.startswith(f"{UP}.q")}
    ).has_ended
    assert not pusher.call("bucket", {stale: new[stale]}).has_ended
    rest = {name: values for name, values in new.items() if name != stale}
    assert pusher.seal(pusher.call("bucket", rest)).digest == worker.lifecycle.keeper.digest


def test_an_update_in_another_format_is_converted_or_refused_by_name(start, folders, tmp_path):
    def saved(folder, packing, group, config):
        case = CASES["gptq"]._replace(packing=packing, group=group, quantization=config)
        stored, meant = four_bit_tensors("gptq", case=case)
        if not config:
            stored = meant
        return write_four_bit_model("gptq", tmp_path / folder, stored, quantization_config=config)

    worker, wide = start(folders["gptq"]), saved("wide", "awq", 64, {})
    awq = saved("awq", "awq", 64, AWQ | {"group_size": 64})
    for folder in (awq, saved("symmetric", "int4", 32, int4(32))):
        update(worker, folder)
        assert outputs(worker, tokens=3) == outputs(start(folder), tokens=3)
    assert stage(start(wide), awq).digest == start(wide).lifecycle.keeper.digest
    served = "and it is served in asymmetric INT4 in groups of 32 with desc_act."
    assert f"is float32, {served}" in stage(worker, wide).error
    assert f"is in NVFP4, {served}" in stage(worker, saved("fp4", "nvfp4", 16, models.NVFP4)).error
    assert "32 with desc_act, and it is served in" in stage(start(awq), folders["gptq"]).error


def test_the_format_enters_the_cache_key(start, folders, tmp_path):
    """The same tensors mean other weights in GPTQ's two versions."""
    changes = [{}, {"checkpoint_format": "gptq_v2"}]
    readies = [
        start(write_four_bit_model("gptq", tmp_path / str(n), quantization_config=GPTQ | change))
        for n, change in enumerate(changes)
    ]
    readies = [worker.handle(Reset("keys")) for worker in readies]
    assert readies[0].weights_digest != readies[1].weights_digest
    assert readies[0].cache_layout != readies[1].cache_layout
    assert readies[0].capacity.quantization == "int4"


def test_what_a_checkpoint_has_beside_its_weights_is_passed_over(start, folders, tmp_path):
    case = CASES["gptq"]._replace(quantization=GPTQ | {"desc_act": False})
    stored = four_bit_tensors("gptq", case=case)[0]
    bare = {name: values for name, values in stored.items() if not name.endswith(".g_idx")}

    def digest(name, tensors):
        options = {"quantization_config": case.quantization}
        worker = start(write_four_bit_model("gptq", tmp_path / name, tensors, **options))
        return worker.lifecycle.keeper.digest

    zero_bias = {f"{UP}.bias": np.zeros(192, "f2")}
    assert digest("full", stored | zero_bias) == digest("bare", bare)
    with pytest.raises(SluiceError, match=r"g_idx .* has no place in asymmetric INT4"):
        digest("scattered", four_bit_tensors("gptq")[0])


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_auto_rounds_checkpoint_is_the_one_whose_packing_it_has(start, tmp_path, name):
    case = CASES[name]._replace(quantization=CASES[name].quantization | {"desc_act": False})
    stored = {k: v for k, v in four_bit_tensors(name, case=case)[0].items() if "g_idx" not in k}
    own = AUTO_ROUND | {"group_size": case.group, "packing_format": f"auto_round:auto_{name}"}
    theirs, ours = (
        start(write_four_bit_model(name, tmp_path / str(n), stored, quantization_config=config))
        for n, config in enumerate((case.quantization, own))
    )
    assert params_of(ours).four_bit
    assert ours.lifecycle.weights_digest == theirs.lifecycle.weights_digest


def test_layers_that_run_as_one_are_widened_if_one_is_in_16_bits(start, tmp_path):
    stored, meant = four_bit_tensors("nvfp4")
    stored = {name: values for name, values in stored.items() if not name.startswith(f"{K}.weight")}
    stored[f"{K}.weight"] = meant[f"{K}.weight"]
    worker = start(write_four_bit_model("nvfp4", tmp_path / "mixed", stored))
    assert f"{Q}.weight" not in params_of(worker).four_bit
    assert_goldens(outputs(worker, tokens=2), "nvfp4", 2)


def test_fp8_and_4_bits_share_a_checkpoint(start, tmp_path):
    stored, meant = four_bit_tensors("nvfp4-modelopt")
    for name in (name for name in meant if ".self_attn." in name and "_proj" in name):
        del stored[f"{name}_scale_2"]
        stored[f"{name}_scale"] = scale = np.array(np.abs(meant[name]).max() / 448)
        stored[name] = (meant[name] / scale).astype(ml_dtypes.float8_e4m3fn)
    layers = {f"{LAYER}.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkvo"}
    layers[f"{LAYER}.mlp.experts"] = MODELOPT
    config = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    worker = start(
        write_four_bit_model("nvfp4-modelopt", tmp_path, stored, quantization_config=config)
    )
    params = params_of(worker)
    assert params.download(f"{Q}.weight").tobytes() == stored[f"{Q}.weight"].tobytes()
    assert set(params.four_bit) == set(filter(is_mlp, params.named))
    for (_, found), golden in zip(
        outputs(worker, tokens=1), four_bit_golden("nvfp4-modelopt")["results"], strict=True
    ):
        assert found[0] == pytest.approx(golden["output_logprobs"][0], abs=0.5)


@pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=lambda format: format.name)
def test_every_fp4_byte_and_scale_keeps_its_value(format):
    codes = np.tile(np.arange(256, dtype=np.uint8), (16, 4))
    if format == NVFP4:
        stored = np.resize(np.arange(127, dtype=np.uint8), (16, 128))
        scales = stored.view(ml_dtypes.float8_e4m3fn)
        pieces = {".weight": codes, ".weight_scale": scales, ".weight_scale_2": np.ones((), "f4")}
    else:  # a row has scales within 2**30 of each other
        stored = (14 * np.arange(16)[:, None] + 4 + np.arange(64) % 31).astype(np.uint8)
        scales = np.exp2(stored - 127.0)
        pieces = {".weight_packed": codes, ".weight_scale": stored}
    weight = PACKINGS["modelopt" if format == NVFP4 else "ct_mxfp4"](pieces)
    halves = np.stack([codes & 15, codes >> 4], -1).reshape(16, -1).view(ml_dtypes.float4_e2m1fn)
    right = halves.astype(np.float64) * scales.astype(np.float64).repeat(format.group, 1)
    served = (weight.served(format, part, np.arange(16)) for part in ("", SCALES, FACTORS))
    # A scale of 0 becomes the smallest, 2**-30 of its row's largest.
    np.testing.assert_allclose(
        dequantize(format, *served), right, 0, 6 * 448 * 2.0**-30 * (format == NVFP4)
    )
    np.testing.assert_array_equal(weight.widened(np.arange(16)), right)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {f"{UP}.qzeros": None}, f"lacks {UP}.qzeros"),
        ("gptq", {f"{UP}.scales": np.ones((2, 96), "f2")}, r"\.scales is float16 \(2, 96\), not"),
        ("gptq", {f"{UP}.scales": np.full((2, 192), np.inf, "f2")}, "holds NaN or infinity"),
        ("gptq", {f"{UP}.g_idx": np.zeros(64, "i4")}, "does not give each group 32 inputs"),
        ("gptq", {f"{K}.g_idx": np.arange(64, dtype="i4") % 2}, "with the same g_idx"),
        ("gptq", {f"{UP}.bias": np.ones(192, "f2")}, "up_proj.bias, unknown to its config"),
        ("gptq", {"model.norm.weight": np.ones(64, "i4")}, "norm.weight as int32, which is part"),
        ("nvfp4", {f"{UP}.weight_global_scale": np.zeros(1, "f4")}, "holds NaN or infinity"),
        ("mxfp4", {f"{UP}.weight_scale": np.full((192, 2), 255, "u1")}, "holds NaN or infinity"),
        ("mxfp4", {f"{UP}.weight_packed": np.ones(5, "u1")}, "make no weight in MXFP4"),
    ],
)
def test_a_faulty_piece_is_named(start, tmp_path, name, changes, cause):
    tensors = {k: v for k, v in (four_bit_tensors(name)[0] | changes).items() if v is not None}
    with pytest.raises(SluiceError, match=cause):
        start(write_four_bit_model(name, tmp_path / "model", tensors))


def checked(tmp_path, name, config, ranks=1):
    (tmp_path / "config.json").write_text(
        json.dumps(CASES[name].config | {"quantization_config": config})
    )
    check_widths(read_model_config(tmp_path), read_quantization(tmp_path), ranks)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AWQ | {"version": "GEMV"}, "AWQ's gemv packing"),
        (AWQ | {"group_size": 16}, "AWQ in groups of 16"),
        (AWQ, "down_proj has 192 inputs, .* INT4 in groups of 128 needs multiples"),
        (GPTQ | {"bits": 8}, "GPTQ of 8 bits"),
        (GPTQ | {"dynamic": {"+:.*gate.*": {"bits": 3}}}, "GPTQ of 3 bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a valid model config"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's marlin packing"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "AutoRound's auto_round packing"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound's data_type mx_fp"),
        (AUTO_ROUND | {"act_bits": 8}, "AutoRound's act_bits 8"),
        (AUTO_ROUND | {"extra_config": {Q: {"bits": 8}}}, "AutoRound of 8 bits"),
        (int4(32) | {"format": "int-quantized"}, "compressed-tensors' int-quantized format"),
        (int4(32) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method bitsandbytes"),
    ],
)
def test_a_variant_that_cannot_run_is_refused_from_its_config_alone(tmp_path, config, cause):
    with pytest.raises(SluiceError, match=cause):
        checked(tmp_path, "gptq", config)


def test_so_are_ranks_that_cut_a_group_and_a_flag_that_asks_for_fp8(start, folders, tmp_path):
    with pytest.raises(SluiceError, match=r"leaves each rank 96, and .* groups of 64 .* Use 1,"):
        checked(tmp_path, "gptq", int4(64), 2)
    with pytest.raises(SluiceError, match="Experts with desc_act cannot be cut among ranks"):
        checked(tmp_path, "gptq-experts", GPTQ, 2)
    with pytest.raises(SluiceError, match="is in int4, and --quantization fp8 is for"):
        start(folders["gptq"], quantization="fp8")


def test_a_config_gives_each_module_its_format():
    def formats(config):
        return [parse_quantization(config).format_of(name) for name in (Q, K, UP)]

    scattered, coarse = FourBit("asymmetric", 32, True), FourBit("asymmetric", 128, True)
    dynamic = {r"-:.*\.k_proj": {}, r"+:.*\.mlp\.": {"group_size": 256}}
    assert formats(GPTQ | {"dynamic": dynamic}) == [scattered, WIDE, coarse]
    listed = {"modules_in_block_to_quantize": [["mlp.up_proj"]], "group_size": -1}
    assert formats(GPTQ | listed) == [WIDE, WIDE, FourBit("asymmetric", 32)]
    extra = {K: {"bits": 16, "data_type": "float"}, r"mlp\.up": {"group_size": 128}}
    plain = [FourBit("asymmetric", 32), WIDE, FourBit("asymmetric", 128)]
    assert formats(AUTO_ROUND | {"extra_config": extra}) == plain
    mixed = int4(32, actorder="group") | {"format": "mixed-precision"}
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    mixed["config_groups"]["group_1"] = {"targets": ["re:.*self_attn"], "weights": weights}
    assert formats(mixed) == [Fp8(), Fp8(), FourBit("symmetric", 32, True)]
