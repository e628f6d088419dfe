"""Each architecture over several ranks, through HTTP, against what transformers generates."""

import base64
import io
import json

import numpy as np
import pytest

from tests.replay import PROMPT, assert_as_transformers
from tests.rig.cluster import cluster
from tests.services.worker.driver import start_worker
from tests.services.worker.weights import test_fp8
from tests.support import DATA
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
SPARSE = [
    "qwen3_moe",
    "ernie4_5_moe",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v32-window",
    "glm_moe_dsa",
]
KEEP_EXPERTS = ("ernie4_5_moe", "glm_moe_dsa")  # a block in two shards, and in one
SETTINGS = {"swap_space": 0.02, "kv_transfer_timeout": 600, "max_num_batched_tokens": 48}


def check_together(server, name):
    """Return the tokens of each prompt that were cached."""
    outputs = [server.start(prompt, OUTPUT_TOKENS) for prompt in PROMPTS]
    for output, golden in zip(outputs, GOLDENS[name], strict=True):
        assert output.result().tokens == golden["output_ids"]
        assert output.logprobs == pytest.approx(golden["output_logprobs"], abs=5e-3)
    return [output.cached for output in outputs]


# This Llama has biases, and fewer KV heads than four.
@pytest.mark.parametrize(("name", "size"), [*((name, 2) for name in SPARSE), ("llama", 4)])
def test_computed_and_then_from_the_host_tier(tiny_model, tmp_path, name, size):
    settings = SETTINGS | {"enable_return_routed_experts": name in KEEP_EXPERTS}
    with cluster(tmp_path, tiny_model(name), tensor_parallel_size=size, **settings) as server:
        assert check_together(server, name) == [0, 0, 0]
        server.wait_for_saved(sum((len(prompt) + OUTPUT_TOKENS - 1) // 16 for prompt in PROMPTS))
        server.do("sleep")  # the new pools are blank
        server.do("wake")
        server.wait_for_host_tier()
        assert check_together(server, name) == [(len(p) - 1) // 16 * 16 for p in PROMPTS]
        if size > 2:  # an all-reduce would add a token's parts by its place in the step
            alone = [server.generate(one, 8, cache_salt="alone").logprobs for one in PROMPTS]
            server.do("pause")  # so that they begin in one step
            together = [server.start(one, 8, cache_salt="together") for one in PROMPTS]
            server.do("resume")
            assert [one.result().logprobs for one in together] == alone
        if name in KEEP_EXPERTS:
            body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
            [choice] = server.do("/v1/completions", **body)["choices"]
            experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            assert_as_transformers(name, choice["token_ids"], experts)


def test_fp8_weights_and_kv_are_as_close_as_on_one_rank(cpu_runtime, tmp_path, monkeypatch):
    """Each rank scales its own part of a layer's input, so the two differ by that rounding."""
    monkeypatch.setitem(test_fp8.CONFIG, "head_dim", 128)
    stored, meant = test_fp8.publish(test_fp8.random_tensors(), "by block")
    folder = test_fp8.write(tmp_path / "fp8", stored, test_fp8.BLOCKS)
    exact = test_fp8.scores(
        start_worker(cpu_runtime, test_fp8.write(tmp_path / "wide", meant), False)
    )
    one = test_fp8.scores(start_worker(cpu_runtime, folder, False, kv_cache_dtype="fp8"))
    with cluster(
        tmp_path, folder, tensor_parallel_size=2, kv_cache_dtype="fp8", **SETTINGS
    ) as server:
        body = {"prompt": PROMPTS[2], "max_tokens": 1, "prompt_logprobs": 0}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    pairs = zip(choice["prompt_logprobs"][1:], PROMPTS[2][1:], strict=True)
    two = np.array([own[str(token)]["logprob"] for own, token in pairs])
    assert 0 < np.abs(two - exact).mean() < 1.5 * np.abs(one - exact).mean()
