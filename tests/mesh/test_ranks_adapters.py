"""An adapter of a hybrid with experts, on a server with two ranks, against PEFT."""

import pytest

from tests.adapter_folders import adapter_goldens, write_adapter
from tests.family_models import write_family_model
from tests.rig.client import Client
from tests.rig.mesh import variables
from tests.server import serving

NAME = "qwen3_5_moe"


def test_two_ranks_match_peft_also_after_a_sleep(tmp_path):
    golden, model = adapter_goldens()[NAME], write_family_model(NAME, tmp_path / "model")
    flags = "--enable-lora", "--lora-modules", f"tuned={write_adapter(NAME, tmp_path / 'tuned')}"
    env = variables(tensor_parallel_size=2, swap_space=0, language_model_only=True)
    with serving(model, *flags, env=env) as server:
        client, expected = Client(server.url), golden["logprobs"][-len(golden["output"]) :]
        for _ in range(2):
            beside = client.start(golden["prompt"], 8)
            output = client.generate(golden["prompt"], len(expected), model="tuned")
            assert output.tokens == golden["output"] != beside.result().tokens[: len(expected)]
            assert output.logprobs == pytest.approx(expected, abs=2e-3)
            client.do("sleep")
            client.do("wake")
