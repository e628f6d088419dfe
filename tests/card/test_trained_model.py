"""SmolLM2's trained weights in a real server, through a clear, an update, a sleep and a wake.

TRAINED_MODEL names a folder to take in place of the hub's, and has the test run even with no card.
Its weights may be rounded, so the logprobs are held to a reference that reads the same folder.
"""

import functools
import json
import os
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sluice.services.worker.models.llama_reference import LlamaReference
from tests.rig.client import Client
from tests.server import serving
from tests.support import DATA, SMOLLM2

GOLDENS = json.loads((DATA / "smollm2.json").read_text())[SMOLLM2]
PROMPTS = [GOLDENS[0]["prompt_ids"], GOLDENS[2]["prompt_ids"], GOLDENS[3]["prompt_ids"][:100]]
CACHED = [(len(prompt) - 1) // 16 * 16 for prompt in PROMPTS]
UNCACHED = [0] * len(PROMPTS)
TOKENS = 16
# The mean error of a logprob, and the largest. transformers' own bf16 has about 0.03 and 0.3.
TOLERANCES = {"cpu": (1e-3, 5e-3), "cuda": (0.06, 0.5)}
FLAGS = "--max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 64 --num-device-blocks 64"
FLAGS += " --swap-space 0.1 --kv-fetch always --kv-transfer-timeout 60"


@pytest.fixture
def folder(request, runtime):
    if named := os.environ.get("TRAINED_MODEL"):
        return Path(named)
    if runtime.device.kind != "cuda":
        pytest.skip("it takes over a minute on the CPU; set TRAINED_MODEL to run it there")
    return request.getfixturevalue("smollm2_folder")


def write_update(source, target):
    """Weights that are still a language model's, with other KV in every layer."""
    target.mkdir()
    shutil.copyfile(source / "config.json", target / "config.json")
    tensors = load_file(source / "model.safetensors")
    for name, values in tensors.items():
        if "v_proj" in name or "k_proj" in name:
            tensors[name] = (values.astype(np.float32) * 0.8).astype(values.dtype)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def reference_of(folder):
    """Gives a reply's logprobs. Replies repeat, so it remembers them."""
    reference = LlamaReference(folder)
    return functools.cache(lambda prompt, output: reference.logprobs([*prompt], [*output]))


def errors_of(outputs, reference):
    errors = [reference(tuple(one.prompt), tuple(one.tokens)) - one.logprobs for one in outputs]
    return np.abs(np.concatenate(errors))


def test_the_reference_gives_transformers_logprobs(request):
    if "TRAINED_MODEL" in os.environ:
        pytest.skip("the goldens are of the hub's weights")
    reference, golden = LlamaReference(request.getfixturevalue("smollm2_folder")), GOLDENS[2]
    logprobs = reference.logprobs(golden["prompt_ids"], golden["output_ids"])
    assert logprobs == pytest.approx(golden["output_logprobs"], abs=5e-4)


@pytest.mark.timeout(600)
def test_logprobs_are_right_through_a_clear_an_update_a_sleep_and_a_wake(runtime, folder, tmp_path):
    update = write_update(folder, tmp_path / "update")
    old, new = reference_of(folder), reference_of(update)
    mean, largest = TOLERANCES[runtime.device.kind]

    def check(when, reference, cached):
        started = [client.start(prompt, TOKENS, temperature=1, seed=7) for prompt in PROMPTS]
        outputs = [output.result() for output in started]
        errors = errors_of(outputs, reference)
        print(f"{when}: mean error {errors.mean():.2g}, largest {errors.max():.2g}")
        assert len(errors) == TOKENS * len(PROMPTS), when
        assert errors.mean() < mean and errors.max() < largest, when
        assert [output.cached for output in outputs] == cached, when
        return outputs

    with serving(folder, "--device", runtime.device.kind, *FLAGS.split()) as server:
        client = Client(server.url)
        client.wait_for_host_tier()
        check("at the start", old, UNCACHED)
        check("from the cache", old, CACHED)

        client.do("cache/clear")
        check("after a clear", old, UNCACHED)

        client.do("weights", model=update, version="new")
        outputs = check("after an update", new, UNCACHED)
        assert {output.version for output in outputs} == {"new"}
        assert errors_of(outputs, old).mean() > 0.2, "the old weights would have passed too"

        client.wait_for_saved(sum((len(prompt) + TOKENS - 1) // 16 for prompt in PROMPTS))
        for level in (1, 2):
            client.do("sleep", level=level)
            with pytest.raises(httpx.HTTPStatusError, match="503"):
                client.generate(PROMPTS[0])
            client.do("wake")
            check(f"after a sleep at level {level}, from the host tier", new, CACHED)
        assert "Traceback" not in server.log()
