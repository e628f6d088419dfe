"""MTP and EAGLE-3: their logits against plain references, drafts under load, and weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Weights
from sluice.shared.protocol.messages import Admit, ChoiceParams, Plan, Reset
from tests import draft_heads as tiny
from tests.adapter_folders import adapter_goldens, write_adapter
from tests.rig.repetitive import write_repetitive_family
from tests.services.worker.adapters import support as adapters
from tests.services.worker.drafters.crowd import MODELS, assert_drafts_change_no_bit
from tests.services.worker.driver import start_worker
from tests.services.worker.weights.pushing import Pusher
from tests.services.worker.weights.test_folder_rules import stage, update

GOLDENS = json.loads((Path(tiny.__file__).parent / "data/drafts.json").read_text())["heads"]
MTP = {"method": "mtp", "num_speculative_tokens": tiny.DEPTH}


def eagle(form, model, **size):
    head = tiny.write_eagle(form, model, model / "head", **size)
    return MTP | {"method": "eagle3", "model": str(head)}


def write(name, folder):
    """Write a model with a head. Return its folder, and the settings that serve it."""
    if name in tiny.EAGLE_FORMS:
        config = eagle(name, tiny.write_model("qwen3", folder))
    else:
        config, _ = MTP, tiny.add_mtp(name, tiny.write_model(name, folder))
    return folder, {"speculative_config": json.dumps(config)}


def head_logits(worker, tokens, steps=tiny.STEPS):
    """Decode beside another row. Return the listed logits and the token of each draft, by index.

    The second step's drafts are replaced by two right ones, and the last asks for none.
    """
    runner, found, made = worker.lifecycle.runner, {}, 0
    graphs, tables, device = runner.graphs, runner.rows.tables, runner.device
    draft, prompt, passes = type(graphs).draft.__get__(graphs), list(tiny.PROMPT), []

    def read(address, size, dtype):
        values = np.empty(size, dtype)
        device.copy(values.ctypes.data, address, values.nbytes)
        device.synchronize()
        return values

    def watched(shape, runs, is_first):
        draft(shape, runs, is_first)
        width, own = graphs.draft_logits.shape[1], tables["tokens"]
        logits = read(graphs.draft_logits.data_ptr(), (runs, width), np.float32)[:, tiny.LISTED]
        passes.append((logits, read(own.pointer.address, own.shape[1], np.int32)[len(prompt) :]))
        if made == 2 and len(passes) == tiny.DEPTH - 1:
            tables.write("tokens", [*tokens[2:4], 0], 0, len(prompt) + made)

    def run(count, depth, **changes):
        plan = Plan("heads", worker._next_step, rows=[1, 0], counts=[1, count], **changes)
        plan.draft_depth = depth
        result = worker.collect(worker.handle(plan))
        return [token for row, token in zip(result.rows, result.tokens, strict=True) if row == 0]

    graphs.draft = watched
    worker.handle(Reset("heads"))
    params = ChoiceParams(20)
    own = Admit(0, 0, prompt, 0, len(prompt) + 20, list(range(1, 8)), params, len(prompt))
    run(60, 0, admit=[own, Admit(1, 1, [9], 0, 21, [8, 9], params, 1)])
    count, wrong = len(prompt) - 60, 0
    while made < steps:
        passes.clear()
        drawn = run(count, int(made + 1 < steps), rewind=[(0, wrong)] if wrong else [])
        assert drawn[: len(tokens) - made] == tokens[made:][: len(drawn)]
        for depth, (logits, drafts) in enumerate(passes[: tiny.DEPTH - 1] if made else (), 1):
            found[tiny.DEPTH * (made - 1) + depth] = logits[depth], drafts[made + depth]
        wrong, made, count = (count - len(drawn) if made else 0), made + len(drawn), 1 + tiny.DEPTH
        if made < steps:
            found[tiny.DEPTH * (made - 1)] = passes[-1][0][len(drawn)], passes[-1][1][made]
    del graphs.draft
    return found


def assert_golden(worker, name, steps=tiny.STEPS):
    golden = GOLDENS[name]
    found = head_logits(worker, golden["tokens"], steps)
    assert len(found) >= steps // 2 * tiny.DEPTH
    for index, (logits, token) in found.items():
        np.testing.assert_allclose(logits, golden["logits"][index], atol=3e-3, err_msg=str(index))
        assert token == golden["drafts"][index]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "specforge"])
def test_a_heads_logits_are_those_of_a_plain_reference(start, tmp_path, name):
    folder, settings = write(name, tmp_path)
    assert_golden(start(folder, **settings), name)


@pytest.mark.parametrize(
    "name", ["glm4_moe", "deepseek_v3", "deepseek_v32", "speculators", "modelopt"]
)
def test_so_are_those_of_the_other_heads(cpu_runtime, start, tmp_path, name):
    ops = "kernels" if name.startswith("deepseek") or cpu_runtime.name == "torch" else "paddle"
    folder, settings = write(name, tmp_path)
    assert_golden(start(folder, cpu_ops=ops, **settings), name)


def test_tritons_ops_give_a_head_those_logits(triton_runtime, tmp_path):
    folder, settings = write("modelopt", tmp_path)
    assert_golden(start_worker(triton_runtime, folder, True, **settings), "modelopt", steps=2)


def assert_eagle3_changes_no_bit(start, folder):
    assert_drafts_change_no_bit(start, folder, eagle("specforge", folder, size=2000), heat=20)


def assert_mtp_changes_no_bit(start, name, folder, **settings):
    folder = tiny.add_mtp(name, write_repetitive_family(name, folder))
    assert_drafts_change_no_bit(start, folder, MTP, heat=10, **settings)


def test_eagle3_changes_no_bit_of_a_dense_model_under_load(start, tmp_path):
    assert_eagle3_changes_no_bit(start, MODELS["dense"](tmp_path))


def test_mtp_changes_no_bit_of_a_hybrid_under_load(start, tmp_path):
    assert_mtp_changes_no_bit(start, "qwen3_5_moe", tmp_path)


def test_eagle3_changes_no_bit_of_a_hybrid_under_load(cpu_runtime, start, tmp_path):
    assert_eagle3_changes_no_bit(start, MODELS["hybrid"](tmp_path))


def test_mtp_changes_no_bit_of_glm_with_routed_experts(cpu_runtime, start, tmp_path):
    assert_mtp_changes_no_bit(start, "glm4_moe", tmp_path, enable_return_routed_experts=True)


def test_a_head_and_adapters_leave_each_other_alone(cpu_runtime, start, tmp_path):
    folder, settings = write(name := "qwen3_5_moe", tmp_path / "model")
    worker, expected = start(folder, **settings, **adapters.LORA), adapter_goldens()[name]
    digest = adapters.stage(worker, write_adapter(name, tmp_path / "adapter", 0))
    [(tokens, logprobs), _] = adapters.run(worker, [(digest, expected["prompt"]), (None, [9])])
    assert tokens == expected["output"]
    assert logprobs == pytest.approx(expected["logprobs"], abs=2e-3)
    assert_golden(worker, name)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])
def test_an_update_may_carry_the_head_or_keep_it(cpu_runtime, start, tmp_path, name):
    right, settings = write(name, tmp_path / "right")
    bare = tiny.write_model(name, tmp_path / "bare")
    other = tiny.add_mtp(name, tiny.write_model(name, tmp_path / "other"), seed=1)
    worker = start(other, **settings)
    first, pusher = worker.lifecycle.weights_digest, Pusher.to(worker.lifecycle)
    digest = update(worker, right).digest
    assert digest != first and stage(worker, bare).digest == digest
    assert pusher.push(load_file(bare / "model.safetensors")).digest == digest
    assert_golden(worker, name)

    worker.handle(Reset("pushed", pusher.push(load_file(other / "model.safetensors"))))
    assert worker.lifecycle.weights_digest == first
    worker.handle(Reset("head alone", pusher.push(tiny.mtp_tensors(name, bare), partial=True)))
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
    assert worker.handle(Reset("awake")).weights_digest == digest
    assert_golden(worker, name)

    half = load_file(right / "model.safetensors")
    del half[next(key for key in half if key.endswith(("fc.weight", "eh_proj.weight")))]
    save_file(half, bare / "model.safetensors")
    assert "lacks" in stage(worker, bare / ".." / "bare").error


@pytest.mark.parametrize("name", ["glm4_moe", "specforge"])
def test_a_head_stays_through_an_update_in_fp8_and_reaches_a_new_replica(
    cpu_runtime, start, tmp_path, name
):
    folder, settings = write(name, tmp_path / "first")
    settings |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    later = tiny.write_model("qwen3" if name == "specforge" else name, tmp_path / "later")
    tensors = load_file(later / "model.safetensors")
    save_file(
        tensors | {"model.norm.weight": -tensors["model.norm.weight"]}, later / "model.safetensors"
    )
    weights = Weights(stage(start(folder, **settings), later).digest, "1", str(later))
    joiner = start_worker(cpu_runtime, folder, False, data_dir=tmp_path / "new", **settings)
    assert weights.digest != joiner.lifecycle.weights_digest
    assert joiner.handle(Reset("joined", weights)).weights_digest == weights.digest


@pytest.mark.parametrize(
    ("name", "cause"),
    [("qwen3", "has no head"), ("deepseek_v3", "has no head"), ("qwen3_5_moe", "lacks the head")],
)
def test_mtp_is_refused_for_a_model_without_a_head(cpu_runtime, start, tmp_path, name, cause):
    with pytest.raises(SluiceError, match=cause):
        start(tiny.write_model(name, tmp_path), speculative_config=json.dumps(MTP))


@pytest.mark.parametrize(
    ("changes", "tensors", "cause"),
    [
        ({"hidden_size": 64}, {}, "hidden size of 64"),
        ({"num_hidden_layers": 2}, {}, "a head of 2 layers"),
        ({"eagle_config": None}, {}, r"layers \[2, 1, -1\]"),
        ({"use_aux_hidden_state": False}, {}, "only the last hidden state"),
        ({"intermediate_size": 8}, {}, "has the shape"),
        ({}, {"fc_norm.weight": np.ones(3, "f4")}, "fc_norm.weight, which"),
        ({}, {"d2t": np.full(tiny.EAGLE_VOCAB, 2400)}, "tokens that the model has not"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(cpu_runtime, start, tmp_path, changes, tensors, cause):
    folder, settings = write("specforge", tmp_path)
    tiny.change_config(folder / "head", **changes)
    save_file(load_file(path := folder / "head/model.safetensors") | tensors, path)
    with pytest.raises(SluiceError, match=cause):
        start(folder, **settings)
