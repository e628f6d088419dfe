"""A start, an update and a wake serve the model that transformers loads, or refuse by name."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Weights
from sluice.shared.protocol.messages import ChoiceParams, Reset, StageWeights
from tests.saved_checkpoints import CASES, HEAD, SINGLE, TIED, YARN, save, save_shards, without
from tests.services.worker.driver import generate
from tests.support import DATA
from tests.tiny_models import PROMPTS, VOCAB, tiny_tensors

TRANSFORMERS = json.loads((DATA / "folders.json").read_text())
OWN_HEAD, NO_HEAD = "tied, with a head of its own", "tied, with only the embedding"
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


def assert_serves(worker, case):
    [deltas] = generate(worker, PROMPTS[1:2], ChoiceParams(1, prompt_logprobs=0))
    scores = deltas[0].prompt_scores.logprobs[-len(TRANSFORMERS[case]) :]
    assert scores == pytest.approx(TRANSFORMERS[case], abs=5e-3)


def stage(worker, folder):
    return worker.handle(StageWeights(str(folder), str(folder))).result(60).prepared


def update(worker, folder):
    """Then the folder goes, so that the private copy has to serve."""
    prepared = stage(worker, folder)
    assert prepared.error is None
    weights = Weights(prepared.digest, "new", str(folder / "gone"))
    worker.handle(Reset("updated", weights))
    return weights


@pytest.mark.parametrize("case", CASES)
def test_a_start_gives_transformers_logprobs(start, tmp_path, case):
    assert_serves(start(CASES[case](tmp_path / "model")), case)


@pytest.mark.parametrize("flags", [{}, {"cpu_ops": "paddle"}], ids=str)
def test_updates_tie_and_untie_the_head_and_sleeps_keep_it(start, tmp_path, flags):
    worker = start(CASES[NO_HEAD](tmp_path / "first"), **flags)
    assert_serves(worker, NO_HEAD)
    pool = worker.handle(Reset("first")).pool
    update(worker, CASES[OWN_HEAD](tmp_path / "second"))
    assert worker.handle(Reset("second")).pool == pool
    assert_serves(worker, OWN_HEAD)
    cases = [NO_HEAD, "a single file over older shards", "tied, with only the head", OWN_HEAD]
    for number, case in enumerate(cases):
        update(worker, CASES[case](tmp_path / str(number)))
        assert_serves(worker, case)
        for level in (1, 2):
            worker.handle(Reset("asleep", None, MEMORY_TAGS, level))
            assert_serves(worker, case)


@pytest.mark.parametrize("levels", [[1], [2], [1, 2]])
def test_a_head_from_the_start_survives_a_sleep(start, tmp_path, levels):
    worker = start(CASES[OWN_HEAD](tmp_path / "model"))
    for level in levels:
        worker.handle(Reset("asleep", None, MEMORY_TAGS, level))
    assert_serves(worker, OWN_HEAD)


def test_an_untied_model_takes_a_tied_update(start, tmp_path):
    worker = start(save(tmp_path / "untied"))
    update(worker, CASES[NO_HEAD](tmp_path / "tied"))
    assert_serves(worker, NO_HEAD)


def test_a_stored_copy_of_the_embedding_takes_no_memory_and_leaves_the_digest(start, tmp_path):
    tensors = tiny_tensors("qwen3")
    tensors[HEAD] = tensors["model.embed_tokens.weight"].copy()
    copied = save(tmp_path / "copied", tensors, **TIED)
    worker, plain = start(copied), start(CASES[NO_HEAD](tmp_path / "plain"))
    model = worker.lifecycle.runner.graphs.model
    assert model.head.weight is model.embedding
    assert (
        stage(plain, copied).digest
        == worker.lifecycle.weights_digest
        == plain.lifecycle.weights_digest
    )


def test_an_update_whose_head_does_not_fit_is_refused(start, runtime, tmp_path, monkeypatch):
    worker = start(CASES[NO_HEAD](tmp_path / "old"))
    with monkeypatch.context() as patch:
        patch.setattr(runtime.device, "memory", lambda: (1000, 1 << 30))
        assert HEAD in stage(worker, CASES[OWN_HEAD](tmp_path / "new")).error
    assert_serves(worker, NO_HEAD)


def test_weights_in_fp8_keep_their_own_head(start, tmp_path):
    tied, untied = (
        generate(start(folder, quantization="fp8"), PROMPTS[:1], ChoiceParams(4))[0]
        for folder in (save(tmp_path / "tied", **TIED), save(tmp_path / "untied"))
    )
    assert [(d.tokens, d.logprobs) for d in tied] == [(d.tokens, d.logprobs) for d in untied]


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: (
            "_fsdp_wrapped_module."
            + name.replace(".1.", ".1._fsdp_wrapped_module._checkpoint_wrapped_module.")
        ),
    ],
    ids=["torch.compile", "DDP", "FSDP"],
)
def test_a_trainers_wrappers_are_taken_off_the_names(start, tmp_path, rename):
    tensors = {rename(name): values for name, values in tiny_tensors("qwen3").items()}
    assert_serves(start(save(tmp_path / "model", tensors)), OWN_HEAD)


def test_parts_that_are_not_served_are_ignored_whatever_their_type(start, tmp_path):
    parts = ["visual.blocks.0.norm1.weight", "model.vision_tower.position_ids", "mtp.fc.weight"]
    tensors = tiny_tensors("qwen3") | {name: np.arange(3) for name in parts}
    assert_serves(start(save(tmp_path / "model", tensors)), OWN_HEAD)


def with_value(name, value):
    def write(folder):
        tensors = tiny_tensors("qwen3")
        tensors[name].flat[5] = value
        return save(folder, tensors)

    return write


def with_file(name, content):
    return lambda folder: (save(folder) / name).write_text(json.dumps(content))


def two_copies(folder):
    """The index names the first shard's copy, and transformers takes the last one's."""
    tensors = tiny_tensors("qwen3")
    (save_shards(save(folder), tensors) / SINGLE).unlink()
    first, *_ = tensors
    last = {name: tensors[name] for name in list(tensors)[1::2]}
    save_file(last | {first: tensors[first] + 1}, folder / "part-1.safetensors")


REFUSED = {
    "an adapter": (with_file("adapter_config.json", {"peft_type": "LORA"}), "PEFT adapter"),
    "NaN": (with_value(UP, np.nan), f"{UP} holds NaN"),
    "infinity": (with_value(NORM, -np.inf), f"{NORM} holds NaN or infinity"),
    "NaN in a tied model's head": (
        lambda f: save(
            f, tiny_tensors("qwen3") | {HEAD: np.full((VOCAB, 72), np.nan, "f4")}, **TIED
        ),
        f"{HEAD} holds NaN",
    ),
    "a tied model's misshapen head": (
        lambda f: save(f, tiny_tensors("qwen3") | {HEAD: np.ones((3, 72), "f4")}, **TIED),
        rf"{HEAD}.*\(3, 72\)",
    ),
    "no head": (lambda f: save(f, without(tiny_tensors("qwen3"), HEAD)), f"lacks {HEAD}"),
    "two copies that differ": (two_copies, "embed_tokens.weight.*part-0.*part-1"),
    "attention both ways": (lambda f: save(f, is_causal=False), "is_causal"),
    "a config for each layer": (
        lambda f: save(f, per_layer_config={"1": {"rms_norm_eps": 1.0}}),
        "per_layer_config",
    ),
    "a sliding layer": (
        lambda f: save(f, layer_types=["full_attention", "sliding_attention"]),
        "sliding_attention",
    ),
    "a rope for each kind of layer": (
        lambda f: save(f, rope_parameters={"full_attention": {"rope_theta": 500.0}}),
        "rope for each",
    ),
    "a theta that transformers would drop": (
        lambda f: save(f, rope_scaling=YARN | {"factor": 8}, rope_parameters={"rope_theta": 500}),
        "rope_scaling.*rope_theta",
    ),
    "a scaled rope with no factor": (lambda f: save(f, rope_scaling={"type": "linear"}), "factor"),
    "INT4, in ModelOpt's own file": (
        with_file("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}),
        "quantised weights with ModelOpt's INT4_AWQ",
    ),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_start_and_an_update_refuse_alike(start, tmp_path, fault):
    write, message = REFUSED[fault]
    write(folder := tmp_path / "model")
    with pytest.raises(SluiceError, match=message) as caught:
        start(folder)
    worker = start(CASES[NO_HEAD](tmp_path / "old"))
    assert stage(worker, folder).error == str(caught.value)
    assert_serves(worker, NO_HEAD)


def swap_words(folder):
    spec = json.loads((path := folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"▁w7": 8, "▁w8": 7}
    path.write_text(json.dumps(spec))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_words, "'▁w8' for id 7"),
        (lambda f: (f / "added_tokens.json").write_text('{"<new>": 2500}'), "'<new>' for id 2500"),
    ],
    ids=["other ids", "a new token"],
)
def test_an_update_with_another_tokenizer_is_refused(start, tmp_path, change, message):
    worker = start(folder := save(tmp_path / "model"))
    change(folder)  # a trainer may save over the folder that is served
    assert message in stage(worker, folder).error


def test_an_update_may_have_no_tokenizer_or_the_same_saved_again(start, tmp_path):
    worker, path = start(save(tmp_path / "old")), save(tmp_path / "a") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    (save(tmp_path / "b") / "tokenizer.json").unlink()
    assert [stage(worker, tmp_path / name).error for name in "ab"] == [None, None]


def test_an_update_warns_that_its_template_and_eos_are_not_taken(start, tmp_path, caplog):
    worker, new = start(save(tmp_path / "old")), save(tmp_path / "new", eos_token_id=5)
    (new / "chat_template.jinja").write_text("{{ messages }}")
    assert stage(worker, new).error is None
    assert "other chat templates and other EOS ids" in caplog.text
