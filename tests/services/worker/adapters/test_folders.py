"""Which adapters' folders load, which are refused, and how the private copies are kept."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from sluice.services.worker.adapters import copies
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import Adapter
from sluice.shared.protocol.messages import KeepAdapters
from tests.adapter_folders import adapter_goldens, draw_factors, save_adapter, write_adapter
from tests.family_models import write_family_model
from tests.services.worker.adapters.support import LORA, run, stage
from tests.services.worker.driver import start_worker
from tests.tiny_models import LATENT

NAME, PROMPT = "glm4_moe_lite", list(range(100, 120))
LAYER = "base_model.model.model.layers.1"
QUERY = f"{LAYER}.self_attn.q_a_proj.lora_"


@pytest.fixture(scope="module")
def worker(cpu_runtime, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    model = write_family_model(NAME, root / "model")
    return start_worker(cpu_runtime, model, False, data_dir=root / "data", **LORA)


def golden():
    return dict(adapter_goldens()[NAME]["config"]), draw_factors(
        adapter_goldens()[NAME]["saved"], 0
    )


def logprobs(worker, folder, config, tensors):
    return run(worker, [(stage(worker, save_adapter(folder, config, tensors)), PROMPT)])[0][1]


def by_expert(config, tensors):
    """As prime-rl saves experts, and as PEFT did before transformers stacked them."""
    apart = {
        k.removeprefix("base_model.model."): v for k, v in tensors.items() if ".experts" not in k
    }
    for name in (name for name in tensors if ".experts" in name and "lora_A" in name):
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        parts = ["gate", "up"] if "base_layer" in name else ["down"]
        for expert, own in enumerate(np.split(a, 6)):
            for part, rows in zip(parts, np.split(b[:, expert::6], len(parts)), strict=True):
                module = f"{name.partition('.experts')[0]}.experts.{expert}.{part}_proj"
                apart |= {f"{module}.lora_A.weight": own, f"{module}.lora_B.weight": rows}
    pattern = r"experts\.\d+\.(gate|up)_proj"
    return config | {"rank_pattern": {pattern: 8}, "alpha_pattern": {pattern: 12}}, apart


def as_older_peft(config, tensors):
    """It had the inputs and the outputs of a stack the other way round."""
    for name in [name for name in tensors if ".experts" in name and "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.reshape(len(b), -1, 6).transpose(2, 1, 0).reshape(len(a), -1)
        tensors[other] = a.reshape(6, -1, a.shape[1]).transpose(2, 1, 0).reshape(-1, len(a))
    return config | {"peft_version": "0.18.1"}, tensors


def with_its_name(config, tensors):
    return config, {name.replace(".weight", ".default.weight"): v for name, v in tensors.items()}


@pytest.mark.parametrize("form", [by_expert, as_older_peft, with_its_name])
def test_other_spellings_of_an_adapter_give_the_same_bits(worker, tmp_path, form):
    assert logprobs(worker, tmp_path, *form(*golden())) == logprobs(worker, tmp_path, *golden())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_tensors_are_read_as_their_values(worker, tmp_path, dtype):
    config, tensors = golden()
    narrow = {name: values.astype(dtype) for name, values in tensors.items()}
    wide = {name: values.astype("f4") for name, values in narrow.items()}
    assert logprobs(worker, tmp_path, config, narrow) == logprobs(worker, tmp_path, config, wide)


def test_the_digest_follows_the_result_and_not_how_the_config_was_saved(worker, tmp_path):
    digest = stage(worker, folder := write_adapter(NAME, tmp_path / "a"))
    text = json.dumps(golden()[0] | {"lora_dropout": 0.1}, indent=2, sort_keys=True)
    (folder / "adapter_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert stage(worker, folder) == digest
    assert stage(worker, write_adapter(NAME, folder, lora_alpha=7)) != digest
    assert stage(worker, write_adapter(NAME, folder, seed=1)) != digest


def pair(module, inputs, outputs, rank=4):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"{module}.lora_{side}.weight": np.ones(shape, "f4") for side, shape in shapes.items()}


REFUSED = {
    "use_dora": ({"use_dora": True}, {}),
    "modules_to_save": ({"modules_to_save": ["lm_head"]}, {}),
    "peft_type is IA3": ({"peft_type": "IA3"}, {}),
    "is pissa_niter_4, which changes": ({"init_lora_weights": "pissa_niter_4"}, {}),
    "is not valid": ({"rank_pattern": {"(": 2}}, {}),
    "has a rank of 4, and adapter_config.json says 5": ({"r": 5}, {}),
    "rank of 17 .* --max-lora-rank is 16": (
        {"rank_pattern": {"1.self_attn.o_proj": 17, "gate_up_proj": 8}},
        pair(f"{LAYER}.self_attn.o_proj", 4 * LATENT["v_head_dim"], 64, 17),
    ),
    "layers.9.mlp.up_proj, where": ({}, pair("model.layers.9.mlp.up_proj", 64, 80)),
    "lora_embedding_A": ({}, {"model.embed_tokens.lora_embedding_A": np.ones((4, 9), "f4")}),
    "lm_head.weight, which is no A": ({}, {"lm_head.weight": np.ones((2500, 64), "f4")}),
    "takes 65 inputs": ({}, {f"{QUERY}A.weight": np.ones((4, 65), "f4")}),
    "but no .*lora_B": ({}, {f"{QUERY}B.weight": None}),
    "lora_A.weight holds NaN": ({}, {f"{QUERY}A.weight": np.full((4, 64), np.nan, "f4")}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(worker, tmp_path, message):
    config, tensors = (old | new for old, new in zip(golden(), REFUSED[message], strict=True))
    save_adapter(tmp_path, config, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(SluiceError, match=message):
        stage(worker, tmp_path)


def test_a_truncated_file_and_a_pickle_are_refused(worker, tmp_path):
    file = write_adapter(NAME, tmp_path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(SluiceError, match=f"{file} is truncated"):
        stage(worker, tmp_path)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(SluiceError, match="never unpickles"):
        stage(worker, tmp_path)


def test_a_damaged_copy_is_made_again_and_a_changed_source_is_never_served(worker, tmp_path):
    digest = stage(worker, folder := write_adapter(NAME, tmp_path / "a", seed=5))
    own, before = worker.lifecycle.adapters.copies, run(worker, [(digest, PROMPT)])
    worker.handle(KeepAdapters([Adapter(digest, str(folder))], []))
    with (own.find(digest, True) / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0" * 4)
    assert run(worker, [(digest, PROMPT)]) == before
    shutil.rmtree(own.find(digest, False))
    write_adapter(NAME, folder, seed=6)
    with pytest.raises(AssertionError, match="its source has changed or gone"):
        run(worker, [(digest, PROMPT)])


def test_copies_with_no_name_and_no_user_are_bounded(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_RETIRED", 1)
    own = worker.lifecycle.adapters.copies
    named, used, _, last = (stage(worker, write_adapter(NAME, tmp_path, n)) for n in range(10, 14))
    worker.handle(KeepAdapters([Adapter(named, "/gone")], [used]))
    own._thread.submit(int).result()
    assert {path.name for path in Path(own._root).iterdir()} == {named, used, last}


def test_more_adapters_than_slots_take_turns_with_the_same_bits(worker, tmp_path):
    digests = [stage(worker, write_adapter(NAME, tmp_path, seed)) for seed in range(6)]
    requests = [(digest, PROMPT) for digest in digests * 2]
    alone = [run(worker, [request], scored=False)[0] for request in requests[:6]]
    assert run(worker, requests, scored=False) == alone * 2
    assert len({tuple(logprobs) for _, logprobs in alone}) == 6
